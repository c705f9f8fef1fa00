"""Classic TensorRT and TensorRT-RTX, through Polygraphy."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import importlib
import json
import os
import re
import sys
from typing import Any

import numpy as np

from . import back_to_back, builder_settings, wire
from .gpu import describe_gpu
from .kernel_cache import KernelCache
from .other_work import other_work
from .serve import Channel, EngineError
from .stopwatch import seconds_a_run
from .tally import Tally
from .timing_cache import TimingCache

_NUMPY_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}
# The builder only warns of this, and then ends with an error that blames a node.
_SHORT_OF_MEMORY = re.compile(
    r"out ?of ?memory|insufficient (device )?memory|memory is insufficient", re.IGNORECASE
)


class TensorRTAdapter:
    def __init__(self, channel: Channel, request: dict[str, Any]) -> None:
        self.channel = channel
        self.rtx = request["engine"] == "tensorrt-rtx"
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(self.rtx))
        os.environ["POLYGRAPHY_AUTOINSTALL_DEPS"] = "0"
        # Polygraphy would import PyTorch, which takes seconds, to see that an array is not its own.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        self.trt = importlib.import_module("tensorrt_rtx" if self.rtx else "tensorrt")
        self.polygraphy = importlib.import_module("polygraphy.backend.trt")
        self.errors: list[str] = []
        self.shortages: list[str] = []
        self.renamed: dict[str, str] = {}  # The engine's names for inputs that are outputs too.
        self.logger = self._install_logger()
        self.device = describe_gpu()
        if "cannot_run" in self.device and not self.rtx:
            raise RuntimeError(
                f"TensorRT {self.trt.__version__} needs a GPU even to build, "
                f"and {self.device['cannot_run']}"
            )
        self.weak_typing = hasattr(self.trt.BuilderFlag, "FP16")
        self.kernels = KernelCache(os.path.join(request["scratch"], self.trt.__version__))
        self.engine: Any = None
        self.runner: Any = None
        self.runner_key: tuple | None = None
        self.unfused = False
        self.registered: set[str] = set()

    def describe(self, request: dict[str, Any]) -> dict[str, Any]:
        trt, network = self.trt, self.trt.INetworkDefinition
        has = {
            "strongly_typed": not self.weak_typing
            or hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"),
            "bf16": hasattr(trt.DataType, "BF16"),
            "optimization_level": hasattr(trt.IBuilderConfig, "builder_optimization_level"),
            "max_aux_streams": hasattr(trt.IBuilderConfig, "max_aux_streams"),
            "tactic_shared_memory": hasattr(trt.MemoryPoolType, "TACTIC_SHARED_MEMORY"),
        }
        return {
            "version": self.trt.__version__,
            "precision_flags": self.weak_typing,
            "lacks": [setting for setting, present in has.items() if not present],
            "shows_unfused": hasattr(network, "mark_unfused_tensors_as_debug_tensors"),
            "repeatable_builds": self.rtx,
            "specializes": self.rtx,
            "saves_plans": True,
            **self.device,
        }

    def build(self, request: dict[str, Any]) -> dict[str, Any]:
        self._release_runner()
        self.engine = None
        self.errors.clear()
        self.shortages.clear()
        self.unfused = request["unfused"]
        self.channel.enter("launch")
        self._load_plugins(request["config"]["plugins"], request["config"]["dynamic_plugins"])
        if request["engine_file"]:
            self.channel.enter("start")
            with open(request["engine_file"], "rb") as file:
                return self._load(file.read())

        self.channel.enter("parse")
        builder, network, parser = self._parse(request)
        if request.get("parse_only"):
            return {}
        self.channel.enter("build")
        config = self._attempt(self._config(request, network), builder, network)
        builder_settings.apply(self.trt, network, config, request["config"])
        self._hold_in_float32(network, set(request["float32_nodes"]))
        files = TimingCache(request, self.trt.__version__)
        cache = None if self.rtx else self._attach_timing_cache(config, files)
        plan = self._attempt(
            self.polygraphy.engine_bytes_from_network, (builder, network, parser), config
        )
        if cache is not None:
            files.keep(bytes(cache.serialize()))
        if "cannot_run" in self.device or request["build_only"]:
            return {}
        if request["save_plan"]:
            _save(plan, request["save_plan"])
        self.channel.enter("start")
        return {**self._load(plan), **files.reply}

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        from polygraphy.common import FormattedArray

        self.errors.clear()
        self.shortages.clear()
        self._activate(request["profile"], specialized=request["specialized"])
        self.channel.enter("run")
        feeds = {
            self.renamed.get(name, name): FormattedArray(_packed(tensor), tensor.shape)
            if isinstance(tensor, wire.Raw)
            else tensor
            for name, tensor in wire.read(request["feeds"]).items()
        }

        def infer() -> dict[str, wire.Raw]:
            # Raw buffers, since Polygraphy cannot return BF16 or FP8 as NumPy.
            results = self._attempt(
                self.runner.infer, feeds, check_inputs=False, return_raw_buffers=True
            )
            return {
                name: _raw(np.asarray(raw.array), self.engine.get_tensor_dtype(name), raw.shape)
                for name, raw in results.items()
                if isinstance(raw, FormattedArray)
            }

        with wire.Writer(request["out"] + ".unfused") as unfused:
            if self.unfused:
                self.listener = self._listen(unfused, request["unfused_bytes"])
            with other_work() if request["shares_gpu"] else contextlib.nullcontext():
                tally = Tally(request["runs"], request["seconds"], infer(), request["held"])
                if tally.left:
                    self._attempt(back_to_back.repeat, self.runner, infer, tally)
        reply = {**tally.reply(request["out"]), "unfused": unfused.manifest}
        return {**reply, "latency": self._latency() if request["timed"] else None}

    def _latency(self) -> float | None:
        """The last run's buffers are still bound, so nothing is copied."""
        context, stream = self.runner.context, self.runner.stream
        return seconds_a_run(lambda: context.execute_async_v3(stream.ptr), stream.synchronize)

    def _load_plugins(self, paths: list[str], dynamic: int) -> None:
        self.polygraphy.load_plugins(paths)
        for path in paths[len(paths) - dynamic :]:
            if path not in self.registered and not self.trt.get_plugin_registry().load_library(
                path
            ):
                raise RuntimeError(f"The plugin registry refuses {path}: {' '.join(self.errors)}")
            self.registered.add(path)

    def _install_logger(self) -> Any:
        trt, errors, shortages = self.trt, self.errors, self.shortages

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.WARNING):
                    print(f"[TensorRT {severity.name}] {message}", flush=True)
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(message)
                elif severity == trt.ILogger.WARNING and _SHORT_OF_MEMORY.search(message):
                    shortages.append(message)

        logger = Logger()
        importlib.import_module("polygraphy.backend.trt.util").TRT_LOGGER = logger  # type: ignore[attr-defined]
        polygraphy_logger = importlib.import_module("polygraphy.logger").G_LOGGER
        polygraphy_logger.module_severity = polygraphy_logger.WARNING
        polygraphy_logger.colors = False
        return logger

    def _attempt(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls Polygraphy. On failure, TensorRT's first error says more than the exception."""
        from polygraphy.exception import PolygraphyException

        try:
            return action(*args, **kwargs)
        except PolygraphyException as error:
            if not self.errors:
                raise
            raise EngineError("\n".join(self.shortages[:1] + self.errors)) from error

    def _parse(self, request: dict[str, Any]) -> tuple:
        # TensorRT 11 and RTX are strongly typed whatever is asked.
        typed = request["config"]["strongly_typed"] and self.weak_typing
        try:
            builder, network = self.polygraphy.create_network(strongly_typed=typed)
        except TypeError as null:  # All that the bindings say of a builder that did not start.
            raise RuntimeError("\n".join(self.errors) or null) from null
        if hasattr(self.trt, "init_libnvinfer_plugins"):
            self.trt.init_libnvinfer_plugins(self.logger, "")
        parser = self.trt.OnnxParser(network, self.logger)
        with open(request["model"], "rb") as file:
            # The path only tells the parser where external weights are.
            parsed = parser.parse(
                file.read(), os.path.join(request["weights_folder"], "model.onnx")
            )
        if not parsed:
            found = [parser.get_error(index) for index in range(parser.num_errors)]
            nodes: dict[str, str] = {}
            for error in found:
                if hasattr(error, "node_name") and error.node_name():
                    nodes.setdefault(error.node_name(), _reason(error))
            reasons = [_reason(error) for error in found] or self.errors
            raise EngineError("\n".join(reasons) or "The parser gave no reason.", nodes)
        if self.unfused:
            network.mark_unfused_tensors_as_debug_tensors()
        return builder, network, parser

    def _config(self, request: dict[str, Any], network: Any) -> Any:
        config = request["config"]
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        profiles = []
        for ranges in request["profiles"]:
            profile = self.polygraphy.Profile()
            for tensor in inputs:
                entry = ranges[tensor.name if tensor.name in ranges else _handed_back(tensor.name)]
                bounds = entry["values"] if tensor.is_shape_tensor else entry["shapes"]
                # Polygraphy reads the name as a pattern, and one like x[0] would not match itself.
                profile.add(glob.escape(tensor.name), *(tuple(bound) for bound in bounds))
            profiles.append(profile)

        options: dict[str, Any] = {"tf32": config["tf32"], "profiles": profiles}
        if config["optimization_level"] is not None:
            options["builder_optimization_level"] = config["optimization_level"]
        if config["workspace_bytes"] is not None:
            pool = self.trt.MemoryPoolType.WORKSPACE
            options["memory_pool_limits"] = {pool: config["workspace_bytes"]}
        if config["sparse_weights"]:
            options["sparse_weights"] = True
        if self.weak_typing and not config["strongly_typed"]:
            options.update(dict.fromkeys(_quantised_types(network), True))
        if request["precision_flag"]:
            options.update({"bf16": config["also_bf16"], request["precision_flag"]: True})
        if request["float32_nodes"]:
            options["precision_constraints"] = "obey"
        return self.polygraphy.CreateConfig(**options)

    def _attach_timing_cache(self, config: Any, files: TimingCache) -> Any:
        """Polygraphy would leave a lock beside the file, and ignore a cache that does not fit."""

        def attach(content: bytes) -> Any:
            cache = config.create_timing_cache(content)
            fits = cache is not None and config.set_timing_cache(cache, ignore_mismatch=False)
            return cache if fits else None

        earlier = files.earlier()
        cache = (earlier and attach(earlier)) or attach(files.given())
        if cache is None:
            raise RuntimeError(
                f"TensorRT {self.trt.__version__} on this GPU cannot use the timing cache "
                f"{files.users}, so leave it out ({' '.join(self.errors[-1:])})"
            )
        self.errors.clear()
        return cache

    def _hold_in_float32(self, network: Any, names: set[str]) -> None:
        if not names:
            return
        for layer in network:
            if names & {layer.name, *_onnx_nodes(getattr(layer, "metadata", ""))}:
                outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
                if all(output.dtype.name in ("FLOAT", "HALF", "BF16") for output in outputs):
                    layer.precision = self.trt.float32
                    for index in range(layer.num_outputs):
                        layer.set_output_type(index, self.trt.float32)

    def _load(self, plan: Any) -> dict[str, Any]:
        self.engine = self._attempt(self.polygraphy.engine_from_bytes, plan)
        inspector = self.engine.create_engine_inspector()
        text = inspector.get_engine_information(self.trt.LayerInformationFormat.JSON)
        try:
            described = json.loads(text, strict=False).get("Layers", [])
        except ValueError:
            described = []
        # An engine that was not built at detailed verbosity has only the names.
        layers = [_layer(each if isinstance(each, dict) else {"Name": each}) for each in described]
        names = list(map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)))
        self.renamed = _renamed_inputs(self.trt, self.engine, names)
        types = {name: _dtype_name(self.engine.get_tensor_dtype(name)) for name in names}
        return {"layers": layers, "types": types}

    def _activate(self, profile: int, *, specialized: bool) -> None:
        if self.runner_key == (profile, specialized):
            return
        self._release_runner()
        self.channel.enter("start")
        if self.rtx:
            context = self.kernels.create_context(
                self.engine, self._pinned(specialized=specialized)
            )
        else:
            context = self.engine.create_execution_context()
        if context is None:
            said = "\n".join(self.shortages[:1] + self.errors)
            raise EngineError(said or "No execution context could be created.")
        runner = self.polygraphy.TrtRunner(context, optimization_profile=profile or None)
        self._attempt(runner.activate)
        self.runner, self.runner_key = runner, (profile, specialized)

    def _pinned(self, *, specialized: bool) -> Any:
        """Left alone, RTX swaps kernels in the background, and no two runs are comparable."""
        strategies = self.trt.DynamicShapesKernelSpecializationStrategy
        self.runtime_config = self.engine.create_runtime_config()  # Must outlive the context.
        self.runtime_config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if specialized else strategies.NONE
        )
        return self.runtime_config

    def _release_runner(self) -> None:
        if self.runner is not None:
            self.runner.deactivate()
        self.runner = self.runner_key = None

    def _listen(self, writer: wire.Writer, budget: int) -> Any:
        """Collects unfused debug tensors, up to `budget` bytes in all."""
        from polygraphy import cuda

        trt = self.trt
        left = [budget]

        class Listener(trt.IDebugListener):  # type: ignore[name-defined]
            def process_debug_tensor(
                self, address: int, location: Any, dtype: Any, shape: Any, name: str, stream: int
            ) -> None:
                size = int(np.prod(tuple(shape), dtype=np.int64)) * int(dtype.itemsize or 1)
                if not 0 < size <= left[0]:
                    return
                left[0] -= size
                data = np.empty(size, np.uint8)
                runtime = cuda.wrapper()
                runtime.stream_synchronize(stream)
                if location == trt.TensorLocation.HOST:
                    ctypes.memmove(data.ctypes.data, address, size)
                else:
                    runtime.memcpy(data.ctypes.data, address, size, cuda.MemcpyKind.DeviceToHost)
                writer.add(name, _raw(data, dtype, shape))

        listener = Listener()
        self.runner.set_debug_listener(listener)  # One set on the context, the runner may replace.
        self.runner.context.unfused_tensors_debug_state = True
        return listener


def _save(plan: Any, path: str) -> None:
    """A full disk costs only the journal's copy."""
    with contextlib.suppress(OSError):
        try:
            with open(path, "wb") as file:
                file.write(plan)
        except OSError:
            os.remove(path)


def _reason(error: Any) -> str:
    """For an operator that it lacks, the parser's whole message is the word "false"."""
    said = error.desc()
    return "The parser does not implement this operator." if said.strip() == "false" else said


def _handed_back(name: str) -> str:
    """The parser puts two underscores before the name of an input that is an output too."""
    return name[2:] if name.startswith("__") else name


def _renamed_inputs(trt: Any, engine: Any, names: list[str]) -> dict[str, str]:
    outputs = {name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT}
    inputs = (name for name in names if name not in outputs)
    return {_handed_back(name): name for name in inputs if _handed_back(name) in outputs}


def _raw(data: np.ndarray, dtype: Any, shape: Any) -> wire.Raw:
    if _dtype_name(dtype) in back_to_back.PACKED:
        halves = np.stack([data.reshape(-1) & 15, data.reshape(-1) >> 4], 1)
        data = halves.reshape(-1)[: int(np.prod(tuple(shape), dtype=np.int64))]
    return wire.Raw(data, _dtype_name(dtype), tuple(shape))


def _packed(tensor: wire.Raw) -> np.ndarray:
    if tensor.dtype not in back_to_back.PACKED:
        return tensor.data
    halves = np.pad(tensor.data & 15, (0, tensor.data.size % 2))
    return halves[::2] | halves[1::2] << 4


def _dtype_name(dtype: Any) -> str:
    return _NUMPY_NAMES.get(dtype.name, dtype.name.lower())


def _quantised_types(network: Any) -> set[str]:
    """A weakly typed builder wants the flag of each type that Q/DQ layers use, as `--int8` is."""
    return {
        "fp8"
        if "FP8" in (layer.get_input(0).dtype.name, layer.get_output(0).dtype.name)
        else "int8"
        for layer in network
        if layer.type.name in ("QUANTIZE", "DEQUANTIZE")
    }


def _layer(described: dict[str, Any]) -> dict[str, Any]:
    outputs = described.get("Outputs", [])
    name, value = described.get("TacticName", ""), described.get("TacticValue", "")
    formats = (
        each.get(key) for each in outputs for key in ("Format/Datatype", "Datatype", "Format")
    )
    return {
        "name": described.get("Name", ""),
        "nodes": _onnx_nodes(described.get("Metadata", "")),
        "outputs": [output.get("Name", "") for output in outputs],
        "tactic": f"{name} ({value})" if name and value else name or value,
        "formats": ", ".join(filter(None, formats)),
    }


def _onnx_nodes(metadata: str) -> list[str]:
    """After a name and " | " may come the node's doc string, or the function that it is in."""
    entries = re.findall(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)", metadata)
    return [entry.partition(" | ")[0] for entry in entries]


ADAPTER = TensorRTAdapter  # The class that `serve` makes of this module.
