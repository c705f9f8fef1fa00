"""ONNX Runtime as a candidate: with its optimiser on, or with a TensorRT provider."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import shutil
import tempfile
from typing import Any

import numpy as np
import onnxruntime as ort

from . import spill, wire
from .gpu import describe_gpu
from .heap import Heap
from .provider_options import CLASSIC, RTX_LACKS, provider_options
from .serve import Channel, EngineError
from .stopwatch import seconds_a_run
from .tally import Tally
from .timing_cache import TimingCache

_RTX_PLUGIN = "onnxruntime_ep_nv_tensorrt_rtx"


class OnnxRuntimeAdapter:
    def __init__(self, channel: Channel, request: dict[str, Any]) -> None:
        self.channel = channel
        self.scratch = request["scratch"]
        self.session: Any = None
        self.provider = "CPUExecutionProvider"
        self.devices: list[Any] = []
        self.device: dict[str, str] = {}
        self.tensorrt = request["engine"] == "onnxruntime-tensorrt"
        self.profiling = False
        self.timing: tuple[TimingCache, str] | None = None  # With the provider's own copy of it.
        self.heap = None if self.tensorrt else Heap()
        if self.tensorrt:
            self.device = describe_gpu()
            self._find_provider()

    def describe(self, request: dict[str, Any]) -> dict[str, Any]:
        classic = self.provider == CLASSIC
        return {
            "version": ort.__version__ + (f" ({self.provider})" if self.tensorrt else ""),
            "precision_flags": classic,
            "repeatable_builds": not classic,
            "lacks": ("no_tf32", *(RTX_LACKS if self.devices else ())) if self.tensorrt else (),
            # Reordered FP32 sums lose a few of the 23 bits, and folded normalisations a few more.
            "float32_bits": 10 if self.tensorrt else 14,
            **self.device,
        }

    def build(self, request: dict[str, Any]) -> dict[str, Any]:
        self.session = None
        self.channel.enter("build")
        options = ort.SessionOptions()
        # An arena never gives memory back, and a pattern takes it a second time in the second run.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = self.heap is None
        # Or its idle threads would go on spinning, on the cores that the reference needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        model = request["model"]
        if not request["as_saved"]:
            with open(model, "rb") as file:
                model = file.read()
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", request["weights_folder"]
            )
            # Packing copies every weight, and changes no fusion.
            options.add_session_config_entry("session.disable_prepacking", "1")
        self.channel.enter("launch")
        if not self.tensorrt:
            for plugin in request["config"]["plugins"]:
                options.register_custom_ops_library(plugin)
        providers: Any = [self.provider]
        if self.tensorrt:
            self.profiling = options.enable_profiling = True
            options.profile_file_prefix = os.path.join(self.scratch, "profile")
            settings = self._provider_options(request)
            providers = [(self.provider, settings), "CUDAExecutionProvider"]
            if self.devices:
                options.add_provider_for_devices(self.devices, settings)
                providers = None

        self.channel.enter("build")
        try:
            self.session = ort.InferenceSession(
                model,
                options,
                providers,
                enable_fallback=False,
                disabled_optimizers=request["config"]["disabled_optimizers"],
            )
        except Exception as error:
            said = _plain(error).replace(f"Load model from {request['model']} failed:", "")
            raise EngineError(said) from error
        if self.provider not in self.session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not load {self.provider}")
        self._keep_timing_cache()
        return self.timing[0].reply if self.timing else {}

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        reply = self._run(request)
        if self.heap is not None:
            self.heap.rest(request["idle"])
        return reply

    def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        self.channel.enter("run")
        wanted = {described.name for described in self.session.get_inputs()}
        # Pages that are dropped and read again would count towards a latency.
        map_file = wire.map_plainly if request["timed"] or self.tensorrt else spill.map_file
        given = wire.read(request["feeds"], map_file=map_file)
        feeds = {name: value for name, value in given.items() if name in wanted}
        names = [described.name for described in self.session.get_outputs()]
        if any(isinstance(value, wire.Raw) for value in feeds.values()):
            raise TypeError("ONNX Runtime's Python interface takes no BF16 or FP8 tensors")
        first = self._infer(names, feeds)
        reply: dict[str, Any] = {}
        if self.profiling:
            reply["elsewhere"] = self._nodes_run_elsewhere()
            self._keep_timing_cache()  # For a part with dynamic shapes, the first run builds.
        tally = Tally(request["runs"], request["seconds"], first, request["held"])
        del first  # The tally has a copy, if there are more runs.
        while tally.left:
            tally.add(self._infer(names, feeds))
            if self.heap is not None:
                self.heap.give_back(2 * request["held"])
        reply.update(tally.reply(request["out"]))
        if request["timed"]:
            reply["latency"] = seconds_a_run(lambda: self.session.run(names, feeds))
        return reply

    def _infer(self, names: list[str], feeds: dict[str, Any]) -> dict[str, Any]:
        try:
            values = self.session.run(names, feeds)
        except Exception as error:
            if type(error).__module__ == "builtins":  # The engine's own have classes of their own.
                raise
            raise EngineError(_plain(error)) from error
        outputs: dict[str, Any] = {n: v for n, v in zip(names, values) if isinstance(v, np.ndarray)}
        for described in self.session.get_outputs():
            if described.type == "tensor(float8e4m3fn)":  # It comes back as its bits.
                bits = outputs[described.name]
                outputs[described.name] = wire.Raw(bits, "float8_e4m3fn", bits.shape)
        return outputs

    def _find_provider(self) -> None:
        try:
            plugin = importlib.import_module(_RTX_PLUGIN)
        except ImportError:
            if CLASSIC not in ort.get_available_providers():
                raise RuntimeError("this ONNX Runtime has no TensorRT provider") from None
            self.provider = CLASSIC
            return
        self.provider = plugin.get_ep_name()
        ort.register_execution_provider_library(self.provider, plugin.get_library_path())
        self.devices = [d for d in ort.get_ep_devices() if d.ep_name == self.provider][:1]
        if not self.devices:
            raise RuntimeError(f"{self.provider} finds no GPU that it supports")

    def _provider_options(self, request: dict[str, Any]) -> dict[str, str]:
        ranges = {n: e["shapes"] for n, e in request["profiles"][0].items() if e["dynamic"]}
        given = provider_options(
            self.provider, request["config"], request["precision_flag"], ranges
        )
        return {**self._timing_options(request), **given} if self.provider == CLASSIC else given

    def _timing_options(self, request: dict[str, Any]) -> dict[str, str]:
        """The provider takes a folder, and reads and writes a file there named for the GPU."""
        if self.timing is not None:
            shutil.rmtree(os.path.dirname(self.timing[1]), ignore_errors=True)
        files, folder = TimingCache(request, ort.__version__), tempfile.mkdtemp(dir=self.scratch)
        capability = self.device.get("gpu", "").rpartition("(sm_")[2].rstrip(")")
        self.timing = files, os.path.join(folder, f"{CLASSIC}_cache_sm{capability}.timing")
        if content := files.earlier() or files.given():
            with open(self.timing[1], "wb") as file:
                file.write(content)
        return {"trt_timing_cache_enable": "True", "trt_timing_cache_path": folder}

    def _keep_timing_cache(self) -> None:
        if self.timing is not None:
            files, path = self.timing
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                files.keep(file.read())

    def _nodes_run_elsewhere(self) -> list[str]:
        """The provider may take only part of a graph, or none, and only the profile tells."""
        self.profiling = False
        path = self.session.end_profiling()
        with open(path, encoding="utf-8") as file:
            events = [event for event in json.load(file) if "provider" in event.get("args", {})]
        os.remove(path)
        return [
            event["name"][: -len("_kernel_time")]
            for event in events
            if event["args"]["provider"] != self.provider
            and not event["args"].get("op_name", "").startswith("Memcpy")
        ]


def _plain(error: Exception) -> str:
    """The message without the C++ signature that precedes it, which can fill a screen."""
    return re.sub(r"\S*/(\w+\.(?:h|cc):\d+) .*?\)(?: const)? (?=[A-Z])", r"\1 ", str(error))


ADAPTER = OnnxRuntimeAdapter  # The class that `serve` makes of this module.
