"""The builder: fuses layers, gives each a precision and a tactic, and plants a test's faults."""

import collections
import json
import math
import os

from ._enums import (
    FLOATS,
    DeviceType,
    EngineCapability,
    ProfilingVerbosity,
    TacticSource,
    TensorFormat,
)
from ._logger import REGISTERED, Refusal, check_cuda, refuse
from ._network import INetworkDefinition
from ._release import FOLDER, SINCE_10, VERSION, WEAK_TYPING, Bound, settings
from ._tactics import IHostMemory, ITimingCache, Tuner

__all__ = ["Builder", "IBuilderConfig", "IOptimizationProfile"]

_GPU_BYTES = 8 << 30
_FLAG_FOR = {"HALF": "FP16", "BF16": "BF16", "INT8": "INT8"}
_POINTWISE = ("ACTIVATION", "ELEMENTWISE", "UNARY")


class IOptimizationProfile(Bound):
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        self._shapes[input] = [list(map(int, bound)) for bound in (min, opt, max)]

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = [list(map(int, bound)) for bound in (min, opt, max)]

    def __bool__(self):
        spans = (*self._shapes.values(), *self._values.values())
        return all(a <= b <= c for span in spans for a, b, c in zip(*span, strict=True))


class IBuilderConfig(Bound):
    builder_optimization_level, max_aux_streams, DLA_core = 3, -1, -1
    default_device_type, engine_capability = DeviceType.GPU, EngineCapability.STANDARD
    profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    num_optimization_profiles = property(lambda self: len(self._profiles))
    if WEAK_TYPING:
        algorithm_selector = int8_calibrator = None

    def __init__(self, logger):
        self._logger, self._flags, self._profiles = logger, {"TF32"}, []
        self._pools, self._cache = {}, None
        off = ("CUBLAS", "CUBLAS_LT", "CUDNN") if SINCE_10 else ()
        self._sources = sum(1 << int(s) for s in TacticSource if s.name not in off)

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def get_flag(self, flag):
        return flag.name in self._flags

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_memory_pool_limit(self, pool, pool_size):
        self._pools[pool.name] = pool_size

    def get_memory_pool_limit(self, pool):
        return self._pools.get(pool.name, _GPU_BYTES)

    def set_tactic_sources(self, tactic_sources):
        self._sources = tactic_sources
        return True

    def get_tactic_sources(self):
        return self._sources

    def create_timing_cache(self, serialized_timing_cache):
        try:
            return ITimingCache(serialized_timing_cache)
        except ValueError:
            return refuse(self._logger, "Serialization assertion failed: no timing cache.")

    def set_timing_cache(self, cache, ignore_mismatch):
        if not isinstance(cache, ITimingCache):
            raise TypeError("set_timing_cache(): incompatible function arguments.")
        if cache._made_by != VERSION:
            return refuse(self._logger, f"The timing cache is from {cache._made_by}.", False)
        self._cache = cache
        return True

    def get_timing_cache(self):
        return self._cache


class Builder(Bound):
    def __init__(self, logger):
        if not settings()["starts"]:  # Unlike TensorRT-RTX, it cannot build without a GPU.
            refuse(logger, "CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._logger = logger

    def create_network(self, flags=0):
        return INetworkDefinition(self._logger, flags)

    def create_builder_config(self):
        return IBuilderConfig(self._logger)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        planted, record = settings(), FOLDER / "builds.jsonl"
        turn = len(record.read_text().splitlines()) % len(planted["fastest"])
        tuner = Tuner(config, self._logger, planted["fastest"][turn])
        try:
            check_cuda()
            _check_types(network, config._flags)
            _check_profiles(network, config._profiles)
            plan = _plan(network, config, tuner, planted)
        except Refusal as refusal:
            return refuse(self._logger, refusal)
        tuner.report()
        with record.open("a") as file:
            file.write(json.dumps(plan) + "\n")
        return IHostMemory(json.dumps(plan).encode() + b"\n" + network._model.SerializeToString())


def _check_types(network, flags):
    if network._strongly_typed:
        if asked := flags & {*_FLAG_FOR.values(), "OBEY_PRECISION_CONSTRAINTS"}:
            raise Refusal(f"A strongly typed network takes no {min(asked)} flag.")
        return
    for layer in network:
        wanted = [t.name for t in (layer._precision, *layer._output_types.values()) if t]
        wanted += ["INT8"] * (not SINCE_10 and layer.type.name == "QUANTIZE")
        for flag in {_FLAG_FOR[name] for name in wanted if name in _FLAG_FOR} - flags:
            raise Refusal(f"{layer.name} needs {flag}, which is not configured in the builder.")
        for index, dtype in layer._output_types.items():
            if (dtype.name in FLOATS) != (layer.get_output(index).dtype.name in FLOATS):
                raise Refusal(f"{layer.name} cannot give {dtype.name}.")


def _check_profiles(network, profiles):
    for tensor in (*network._inputs, *network._outputs):
        if not tensor.allowed_formats >> int(TensorFormat.LINEAR) & 1:
            raise Refusal(f"The stand-in has only the linear format, which {tensor.name} forbids.")
    for tensor in network._inputs:
        for profile in profiles or [IOptimizationProfile()]:
            if tensor.is_shape_tensor and tensor.name not in profile._values:
                raise Refusal(f"A profile has no values for the shape tensor {tensor.name}.")
            if -1 in tensor.shape and tensor.name not in profile._shapes:
                raise Refusal(f"A profile has no dimensions for the dynamic input {tensor.name}.")
            for bound in profile._shapes.get(tensor.name, ()):
                sizes = zip(tensor.shape, bound, strict=False)
                if len(bound) != len(tensor.shape) or any(a not in (-1, b) for a, b in sizes):
                    raise Refusal(f"A profile's {bound} does not fit the input {tensor.name}.")


def _fused(network):
    """A pointwise layer joins the layer just before it, if nothing else reads what that gives."""
    readers = collections.Counter(t for layer in network for t in set(layer._inputs))
    readers.update(network._outputs)
    groups = []
    for layer in network:
        given = groups[-1][-1]._outputs if groups else []
        if layer.type.name in _POINTWISE and len(given) == 1 == readers[given[0]]:
            if given[0] in layer._inputs and groups[-1][0].type.name != "CONSTANT":
                groups[-1].append(layer)
                continue
        groups.append([layer])
    return groups


def _types(layer, strongly_typed, flags):
    """The float type that a layer computes in, and the type of each output."""
    declared = [tensor.dtype.name for tensor in layer._outputs]
    if strongly_typed:
        read = (tensor.dtype.name for tensor in layer._inputs)
        return next((name for name in (*read, *declared) if name in FLOATS), "FLOAT"), declared
    # A weakly typed builder takes the fastest type that it may, whatever the model says.
    precision = "HALF" if "FP16" in flags else "BF16" if "BF16" in flags else "FLOAT"
    if layer.type.name in ("CONSTANT", "QUANTIZE") or any(t._is_shape for t in layer._outputs):
        precision = "FLOAT"
    obeyed = flags & {"OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"}
    if obeyed and layer._precision and layer._precision.name in FLOATS:
        precision = layer._precision.name
    outputs = [precision if name in FLOATS else name for name in declared]
    for index, dtype in layer._output_types.items() if obeyed else ():
        outputs[index] = dtype.name
    return precision, outputs


def _faults_in(faults, layer, facts):
    facts = {"node": layer.name, "op": layer._node.op_type, **facts}
    found = [f for f in faults if all(not f[key] or f[key] == facts[key] for key in facts)]
    for fault in found:
        if fault["refuses"]:
            raise Refusal(fault["refuses"], fault["warns"])
    return found


def _between_float_ends(network, group):
    read = [t for t in group[0]._inputs if t in network._inputs]
    made = [t for t in group[-1]._outputs if t in network._outputs]
    return bool(read and made) and all(t.dtype.name == "FLOAT" for t in (*read, *made))


def _plan(network, config, tuner, planted):
    """All that the engine is, but for the model. There is one step for each node, in order."""

    def described(tensor, name=""):
        return {
            "name": name or tensor.name,
            "dtype": tensor.dtype.name,
            "onnx_type": tensor._onnx_type,
            "shape": tensor.shape,
            "is_shape": tensor.is_shape_tensor,
        }

    layers, steps, deaths = [], [], []
    for group in _fused(network):
        name = " + ".join(layer.name for layer in group)
        flags = config._flags
        if planted["spares_reformats"] and _between_float_ends(network, group):
            flags = flags - {"FP16", "BF16"}
        types = [_types(layer, network._strongly_typed, flags) for layer in group]
        tactic = tuner.pick(name, group, types[0][0])
        for layer, (precision, outputs) in zip(group, types, strict=True):
            facts = {"tactic": tactic.name, "precision": precision, "fused": len(group) > 1}
            faults = _faults_in(planted["faults"], layer, facts)
            scale = math.prod(fault["scale"] for fault in faults)
            deaths += [fault["kills_cuda"] for fault in faults if fault["kills_cuda"]]
            declared = [tensor._onnx_type for tensor in layer._outputs]
            steps.append({**facts, "outputs": outputs, "onnx_types": declared, "scale": scale})
        # Only the network's own outputs keep their names.
        outputs = {
            t.name: described(t, "" if t in network._outputs else f"__tensor_{len(layers)}_{n}")
            | {"dtype": types[-1][1][n]}
            for n, t in enumerate(group[-1]._outputs)
        }
        layers.append(
            {
                "name": name,
                "type": group[0].type.name,
                "tactic": tactic.name,
                "hash": tactic.hash,
                "metadata": "\x1e".join(layer.metadata for layer in group),
                "outputs": outputs,
            }
        )
    return {
        "release": VERSION,
        "flags": sorted(config._flags),
        "strongly_typed": network._strongly_typed,
        "tf32": "TF32" in config._flags and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0",
        "optimization_level": config.builder_optimization_level,
        "max_aux_streams": config.max_aux_streams,
        "pools": config._pools,
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "registered": REGISTERED,
        "detailed": config.profiling_verbosity is ProfilingVerbosity.DETAILED,
        "unfused": network._unfused,
        "profiles": [{"shapes": p._shapes, "values": p._values} for p in config._profiles],
        "inputs": list(map(described, network._inputs)),
        "outputs": list(map(described, network._outputs)),
        "layers": layers,
        "steps": steps,
        "kills_cuda": deaths,
    }
