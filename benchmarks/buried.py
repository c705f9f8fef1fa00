"""Puts a real fault of TensorRT-RTX 1.6 two thirds of the way through an exported model."""

import onnx

from fixtures import faults
from fixtures.builder import Builder


def group_norm(b, x, shape):
    return faults.one_group_norm(b, x, shape[1])


def padded_upsample(b, x, shape):
    features = b.op("Relu", faults.upsample(b, x, shape[1], "up1"), name="features")
    large = faults.padded_upsample(b, features, shape[1])
    return b.op("AveragePool", large, kernel_shape=[4, 4], strides=[4, 4])


def bury(source, target, op_type, fault):
    model = onnx.load(source)
    model.opset_import[0].version = 21
    graph = model.graph
    places = [index for index, node in enumerate(graph.node) if node.op_type == op_type]
    place = places[len(places) * 2 // 3]
    node = graph.node[place]
    if op_type == "LayerNormalization":
        shape = next(tensor.dims for tensor in graph.initializer if tensor.dims[1:] == [768])
    elif op_type == "Conv":  # Inference loses the sizes behind a dynamic Reshape.
        shape = [0, next(t.dims[0] for t in graph.initializer if t.name == node.input[1])]
    else:
        shapes = onnx.shape_inference.infer_shapes(model).graph.value_info
        value = next(value for value in shapes if value.name == node.output[0])
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
    b, tensor = Builder(prefix="buried_"), node.output[0]
    node.output[0] = "before_the_fault"
    fault(b, node.output[0], shape)
    b.nodes[-1].output[0] = tensor
    for offset, added in enumerate(b.nodes, 1):
        graph.node.insert(place + offset, added)
    graph.initializer.extend(b.weights)
    onnx.save(model, target)
