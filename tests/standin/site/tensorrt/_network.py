"""The network definition, and the ONNX parser that fills it with one layer for each node."""

import os

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ._enums import DataType, LayerType, NetworkDefinitionCreationFlag, TensorFormat
from ._logger import refuse
from ._release import SINCE_10, UNFUSED_TENSORS, WEAK_TYPING, Bound, field

__all__ = ["ILayer", "INetworkDefinition", "ITensor", "OnnxParser", "ParserError"]

_TYPES = {name: name for name in ("FLOAT", "INT8", "INT32", "BOOL", "UINT8")}
_TYPES |= {"FLOAT16": "HALF", "DOUBLE": "FLOAT", "FLOAT8E4M3FN": "FP8", "UNDEFINED": "FLOAT"}
_TYPES |= {"INT64": "INT64", "BFLOAT16": "BF16", "INT4": "INT4"} if SINCE_10 else {"INT64": "INT32"}
# Some of the operators that onnx-tensorrt lists as unsupported.
_LACKED = {"Bernoulli", "BitShift", "Compress", "Det", "MaxUnpool", "Multinomial", "Unique"}
_LACKED |= set() if SINCE_10 else {"Gelu", "Hardmax", "Mish"}
_LAYER_TYPES = {
    op: LayerType[kind]
    for kind, ops in {
        "CONVOLUTION": "Conv",
        "DECONVOLUTION": "ConvTranspose",
        "MATRIX_MULTIPLY": "MatMul Gemm",
        "ACTIVATION": "Relu LeakyRelu Sigmoid Tanh Clip",
        "ELEMENTWISE": "Add Sub Mul Div Pow Max Min",
        "UNARY": "Neg Exp Log Sqrt Abs Erf",
        "SOFTMAX": "Softmax",
        "SHUFFLE": "Reshape Transpose Flatten Squeeze Unsqueeze",
        "REDUCE": "ReduceMean ReduceSum ReduceMax ReduceMin",
        "CONSTANT": "Constant",
        "SHAPE": "Shape",
        "CAST": "Cast",
        "IDENTITY": "Identity",
        "QUANTIZE": "QuantizeLinear",
        "DEQUANTIZE": "DequantizeLinear",
    }.items()
    for op in ops.split()
}
# For each operator, the first of the inputs whose values decide a shape.
_SIZES_FROM = {"ConstantOfShape": 0, "Range": 0, "Resize": 2}
_SIZES_FROM |= dict.fromkeys(("Reshape", "Expand", "Slice", "Tile", "TopK"), 1)


class ITensor(Bound):
    name, shape, is_shape_tensor = field("_name"), field("_shape"), field("_is_shape")
    allowed_formats = 1 << int(TensorFormat.LINEAR)
    dtype = field("_dtype")
    if WEAK_TYPING:
        dtype = dtype.setter(lambda self, dtype: setattr(self, "_dtype", dtype))

    def __init__(self, name, kind):
        self._name, self._is_shape = name, False
        self._onnx_type = kind.elem_type
        self._dtype = DataType[_TYPES[onnx.TensorProto.DataType.Name(kind.elem_type)]]
        self._shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in kind.shape.dim)


class ILayer(Bound):
    name = metadata = ""
    type = property(lambda self: _LAYER_TYPES.get(self._node.op_type, LayerType.PLUGIN_V2))
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def __init__(self, network, node, inputs, outputs):
        self._network, self._node, self._inputs, self._outputs = network, node, inputs, outputs
        self._precision, self._output_types = None, {}
        self.name = node.name or f"node_of_{node.output[0]}"
        lines = [] if SINCE_10 else node.doc_string.splitlines()
        self.metadata = f"[ONNX Layer: {' | '.join([self.name, *lines])}]"

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    def get_output_type(self, index):
        return self._output_types.get(index, self._outputs[index].dtype)

    if WEAK_TYPING:
        precision_is_set = property(lambda self: self._precision is not None)

        @property
        def precision(self):
            return self._precision or DataType.FLOAT

        @precision.setter
        def precision(self, dtype):
            if self._takes_constraints():
                self._precision = dtype

        def set_output_type(self, index, dtype):
            if self._takes_constraints():
                self._output_types[index] = dtype

        def output_type_is_set(self, index):
            return index in self._output_types

    def _takes_constraints(self):
        reason = f"{self.name}: a strongly typed network takes no precision or output type."
        return not self._network._strongly_typed or refuse(self._network._logger, reason)


class INetworkDefinition(Bound):
    name = "Unnamed Network 0"
    num_layers = property(lambda self: len(self._layers))
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def __init__(self, logger, flags):
        self._logger = logger
        self._flags = {f.name for f in NetworkDefinitionCreationFlag if flags >> int(f) & 1}
        self._strongly_typed = "STRONGLY_TYPED" in self._flags or not WEAK_TYPING
        self._layers, self._inputs, self._outputs = [], [], []
        self._model, self._unfused = None, False

    def __len__(self):
        return len(self._layers)

    def __getitem__(self, index):
        return self._layers[index]

    get_layer = __getitem__

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    if SINCE_10:

        def get_flag(self, flag):
            return flag.name in self._flags

    if UNFUSED_TENSORS:

        def mark_unfused_tensors_as_debug_tensors(self):
            self._unfused = True
            return True


class ParserError(Bound):
    def __init__(self, reason, index=-1, name=""):
        self._reason, self._index, self._name = reason, index, name

    def desc(self):
        return self._reason

    def node(self):
        return self._index

    def __str__(self):
        return f"In node {self._index}: {self._reason}"

    if SINCE_10:

        def node_name(self):
            return self._name


class OnnxParser(Bound):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, model):
        with open(model, "rb") as file:
            return self.parse(file.read(), model)

    def parse(self, model, path=None):
        try:
            model = onnx.ModelProto.FromString(model)
            onnx.load_external_data_for_model(model, os.path.dirname(path or ""))
        except (DecodeError, OSError, onnx.checker.ValidationError) as error:
            self._errors = [ParserError(f"The model cannot be read: {error}")]
            return False
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        del model.graph.value_info[:]  # The parser works out every type for itself.
        kinds = _types_of(model)
        errors = list(self._objections(model.graph, kinds))
        self._errors = errors if SINCE_10 else errors[:1]
        if not errors:
            self._fill(model, kinds)
        return not errors

    def _objections(self, graph, kinds):
        if not SINCE_10 and "EXPLICIT_BATCH" not in self._network._flags:
            yield ParserError("The parser needs a network with an explicit batch dimension.")
        for index, node in enumerate(graph.node):
            if node.op_type in _LACKED or node.domain not in ("", "ai.onnx"):
                yield ParserError(f"Plugin not found for {node.op_type}.", index, node.name)
        for name, kind in kinds.items():
            if (element := onnx.TensorProto.DataType.Name(kind.elem_type)) not in _TYPES:
                yield ParserError(f"Unsupported ONNX data type: {element}, of {name}.")

    def _fill(self, model, kinds):
        network, graph = self._network, model.graph
        tensors = {name: ITensor(name, kind) for name, kind in kinds.items()}
        for node in graph.node:
            ends = (
                [tensors[name] for name in names if name] for names in (node.input, node.output)
            )
            network._layers.append(ILayer(network, node, *ends))
        for layer in reversed(network._layers):
            node = layer._node
            if any(tensor._is_shape for tensor in layer._outputs):
                sizes = () if node.op_type in ("Shape", "Size") else node.input
            else:
                sizes = node.input[_SIZES_FROM.get(node.op_type, len(node.input)) :]
            for name in filter(None, sizes):
                tensors[name]._is_shape = True
        weights = {tensor.name for tensor in graph.initializer}
        network._inputs = [tensors[v.name] for v in graph.input if v.name not in weights]
        network._outputs = [tensors[value.name] for value in graph.output]
        network._model = model


def _types_of(model):
    graph, unknown = onnx.shape_inference.infer_shapes(model).graph, onnx.TypeProto.Tensor()
    kinds = {name: unknown for node in graph.node for name in node.output if name}
    for tensor in graph.initializer:
        kind = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        kinds[tensor.name] = kind.tensor_type
    values = (*graph.value_info, *graph.output, *graph.input)
    return kinds | {value.name: value.type.tensor_type for value in values}
