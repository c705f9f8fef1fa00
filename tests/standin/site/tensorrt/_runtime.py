"""The runtime, engines, their inspector, and execution contexts."""

import contextlib
import ctypes
import json
import math

import numpy as np
import onnx

from ._compute import evaluate
from ._enums import HELD_AS, DataType, TensorFormat, TensorIOMode, TensorLocation
from ._logger import Refusal, check_cuda, refuse
from ._release import RELEASE, SINCE_10, UNFUSED_TENSORS, VERSION, Bound, field, settings
from ._tactics import IHostMemory

__all__ = ["EngineInspector", "ICudaEngine", "IExecutionContext", "IOutputAllocator", "Runtime"]
__all__ += ["IDebugListener"] * SINCE_10
__all__ += ["IStreamReader"] * (SINCE_10 and RELEASE < (11, 0))
__all__ += ["IStreamReaderV2"] * (RELEASE >= (10, 16))

_room = ctypes.CDLL(settings()["cuda"]).standin_room
_room.argtypes, _room.restype = [ctypes.c_void_p], ctypes.c_long


class IOutputAllocator:
    pass


class IDebugListener:
    pass


class IStreamReader:
    pass


class IStreamReaderV2:
    pass


class Runtime(Bound):
    engine_host_code_allowed = False

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        serialized = bytes(serialized_engine)
        try:
            plan = json.loads(serialized.partition(b"\n")[0])
        except ValueError:
            return refuse(self._logger, "Serialization assertion failed: this is no engine.")
        if plan["release"] != VERSION:
            return refuse(self._logger, f"The engine is from {plan['release']}, not {VERSION}.")
        return ICudaEngine(self._logger, plan, serialized)


class ICudaEngine(Bound):
    num_io_tensors = property(lambda self: len(self._tensors))
    num_layers = property(lambda self: len(self._plan["layers"]))
    num_optimization_profiles = property(lambda self: len(self._plan["profiles"]) or 1)

    def __init__(self, logger, plan, serialized):
        self._logger, self._plan, self._serialized = logger, plan, serialized
        self._model = onnx.ModelProto.FromString(serialized.partition(b"\n")[2])
        self._tensors = {tensor["name"]: tensor for tensor in plan["inputs"] + plan["outputs"]}

    def __getitem__(self, index):
        """TensorRT 8 goes through its bindings, of which every profile has a set."""
        profiles = range(1, 1 if SINCE_10 else self.num_optimization_profiles)
        more = [f"{name} [profile {number}]" for number in profiles for name in self._tensors]
        return [*self._tensors, *more][index]

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        is_input = self._tensors[name] in self._plan["inputs"]
        return TensorIOMode.INPUT if is_input else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        if name not in self._tensors:
            return refuse(self._logger, f"The engine has no tensor {name}.", DataType.FLOAT)
        return DataType[self._tensors[name]["dtype"]]

    def get_tensor_shape(self, name):
        return tuple(self._tensors[name]["shape"])

    def get_tensor_format(self, name, profile_index=0):
        return TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return self._tensors[name]["is_shape"] and self._tensors[name] in self._plan["inputs"]

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def serialize(self):
        return IHostMemory(self._serialized)

    def create_execution_context(self):
        return IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector(self._plan)


class EngineInspector(Bound):
    def __init__(self, plan):
        self._plan = plan

    def get_layer_information(self, layer_index, format):
        return json.dumps(self._layer(self._plan["layers"][layer_index]))

    def get_engine_information(self, format):
        names = [tensor["name"] for tensor in self._plan["inputs"] + self._plan["outputs"]]
        ends = {"I/O Tensors": [{"Name": name} for name in names]}
        layers = list(map(self._layer, self._plan["layers"]))
        return json.dumps(
            {"Layers": layers, **(ends if RELEASE >= (11, 0) else {"Bindings": names})}
        )

    def _layer(self, layer):
        if not self._plan["detailed"]:
            return layer["name"]
        outputs = []
        for tensor in layer["outputs"].values():
            dtype = tensor["dtype"].title()
            kind = {"Format/Datatype": dtype}
            if RELEASE >= (11, 0):
                kind = {"Datatype": dtype, "Format": "Row major linear"}
            outputs.append({"Name": tensor["name"], "Dimensions": tensor["shape"], **kind})
        return {
            "Name": layer["name"],
            "LayerType": layer["type"],
            "Outputs": outputs,
            "TacticName": layer["tactic"],
            "TacticValue": f"{layer['hash']:#018x}",
            "Metadata": layer["metadata"],
        }


class IExecutionContext(Bound):
    engine, active_optimization_profile = field("_engine"), field("_profile")
    if UNFUSED_TENSORS:
        unfused_tensors_debug_state = False

    def __init__(self, engine):
        self._engine, self._plan, self._logger = engine, engine._plan, engine._logger
        self._profile, self._listener = 0, None
        self._shapes = {name: engine.get_tensor_shape(name) for name in engine._tensors}
        self._addresses, self._allocators = {}, {}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not 0 <= profile_index < self._engine.num_optimization_profiles:
            return refuse(self._logger, f"The engine has no profile {profile_index}.", False)
        self._profile = profile_index
        return True

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def set_input_shape(self, name, shape):
        shape, own = tuple(shape), self._engine.get_tensor_shape(name)
        if not (self._is_within("shapes", name, shape) if -1 in own else shape == own):
            return refuse(self._logger, f"The profile does not allow {shape} for {name}.", False)
        self._shapes[name] = shape
        return True

    def get_tensor_address(self, name):
        return self._addresses.get(name, 0)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return True

    def execute_async_v3(self, stream_handle):
        try:
            check_cuda(self._plan["kills_cuda"])
            feeds = {tensor["name"]: self._read(tensor) for tensor in self._plan["inputs"]}
            try:
                values = evaluate(self._engine._model, self._plan, feeds)
            except Exception as error:
                raise Refusal(f"A layer cannot run: {error}") from error
            for tensor in self._plan["outputs"]:
                self._write(tensor["name"], _held(values[tensor["name"]], tensor), stream_handle)
        except Refusal as refusal:
            return refuse(self._logger, refusal, False)
        if self._plan["unfused"] and self.unfused_tensors_debug_state and self._listener:
            self._tell_listener(values, stream_handle)
        return True

    if SINCE_10:

        def set_debug_listener(self, listener):
            self._listener = listener
            return True

        def get_debug_listener(self):
            return self._listener

        def set_all_tensors_debug_state(self, flag):
            return True  # This is for tensors marked one by one, which the stand-in lacks.

    def _is_within(self, kind, name, sizes):
        low, _, high = self._plan["profiles"][self._profile][kind][name]
        bounds = zip(low, sizes, high, strict=False)
        return len(sizes) == len(low) and all(a <= b <= c for a, b, c in bounds)

    def _read(self, tensor):
        name, dtype = tensor["name"], HELD_AS[tensor["dtype"]]
        shape, address = self._shapes[name], self.get_tensor_address(name)
        if -1 in shape or not address:
            raise Refusal(f"The input {name} has no shape or no address.")
        size, room = math.prod(shape) * dtype.itemsize, _room(address)
        if room >= 0 if tensor["is_shape"] else room < size:
            raise Refusal(f"CUDA error: an illegal memory access, in reading {name}.")
        value = np.frombuffer(ctypes.string_at(address, size), dtype).reshape(shape)
        if tensor["is_shape"] and not self._is_within("values", name, value.ravel()):
            raise Refusal(f"The profile does not allow the values {value} for {name}.")
        return value

    def _write(self, name, value, stream):
        address = self.get_tensor_address(name)
        if allocator := self._allocators.get(name):
            if SINCE_10 and hasattr(allocator, "reallocate_output_async"):
                address = allocator.reallocate_output_async(
                    name, address, value.nbytes, 256, stream
                )
            else:
                address = allocator.reallocate_output(name, address, value.nbytes, 256)
            allocator.notify_shape(name, value.shape)
        if value.nbytes and _room(address) < value.nbytes:
            raise Refusal(f"CUDA error: an illegal memory access, in writing {name}.")
        ctypes.memmove(address, value.ctypes.data, value.nbytes)
        self._shapes[name] = value.shape

    def _tell_listener(self, values, stream):
        for layer in self._plan["layers"]:
            for name, tensor in layer["outputs"].items():
                value, dtype = _held(values[name], tensor), DataType[tensor["dtype"]]
                where = value.ctypes.data, TensorLocation.HOST
                with contextlib.suppress(Exception):  # The bindings swallow a listener's errors.
                    self._listener.process_debug_tensor(
                        *where, dtype, value.shape, tensor["name"], stream
                    )


def _held(value, tensor):
    with np.errstate(over="ignore"):
        return np.array(value, HELD_AS[tensor["dtype"]], order="C")
