"""Runs model.onnx from this folder and compares it with expected.npz.

Exits with 1 while the bug exists, 0 once it is fixed, and 2 if this machine cannot tell.
Needs NumPy, and either TensorRT 8.5 or later or ONNX Runtime: see settings.json.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import unicodedata
from pathlib import Path
from typing import IO, Any, Callable, Iterator

try:
    import numpy as np
except Exception as error:
    print(f"Cannot tell: {error!a}")
    sys.exit(2)

HERE = Path(__file__).resolve().parent
Infer = Callable[[dict], dict]
Address, Size = ctypes.c_void_p, ctypes.c_size_t
# These come of a missing package or file, or of bad settings. No engine refuses a model with one.
OWN_ERRORS = (ImportError, OSError, KeyError, TypeError, ValueError, AttributeError, MemoryError)
ESCAPE_CODE = re.compile(
    r"(\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b[]PX^_][^\a\x1b]*(\a|\x1b\\)|\x1b[ -/]*[0-~]"
)


class Gpu:
    """Memory and a stream, from the driver itself, so that no CUDA package is needed."""

    def __init__(self) -> None:
        self.cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, context, self.stream = ctypes.c_int(), Address(), Address()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 0)
        self.buffers: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.cuda, function)(*arguments):
            raise OSError(f"{function} gave CUDA error {status}")

    def buffer(self, name: str, size: int) -> int:
        if size > self.sizes.get(name, -1):
            if name in self.buffers:
                self.call("cuMemFree_v2", self.buffers[name])
            self.buffers[name], self.sizes[name] = Address(), size
            self.call("cuMemAlloc_v2", ctypes.byref(self.buffers[name]), Size(size or 1))
        return self.buffers[name].value

    def put(self, name: str, array: np.ndarray) -> int:
        address = self.buffer(name, array.nbytes)
        if array.size:
            host = Address(array.ctypes.data)
            self.call("cuMemcpyHtoD_v2", Address(address), host, Size(array.nbytes))
        return address

    def get(self, name: str, array: np.ndarray) -> np.ndarray:
        if array.size:
            host = Address(array.ctypes.data)
            self.call("cuMemcpyDtoH_v2", host, self.buffers[name], Size(array.nbytes))
        return array


@functools.lru_cache(None)
def tensorrt_with_logger(engine: str) -> tuple[Any, Any]:
    """TensorRT keeps the first logger that it is given."""
    trt = importlib.import_module(engine.replace("-", "_"))
    return trt, trt.Logger(trt.Logger.WARNING)


def build(trt: Any, logger: Any, settings: dict[str, Any]) -> Any:
    creation = trt.NetworkDefinitionCreationFlag
    flags = 1 << int(creation.STRONGLY_TYPED) if settings["strongly_typed"] else 0
    if hasattr(creation, "EXPLICIT_BATCH"):  # Version 8 needs it, and 10 ignores it.
        flags |= 1 << int(creation.EXPLICIT_BATCH)
    builder = trt.Builder(logger)
    network, config = builder.create_network(flags), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(HERE / "model.onnx")):
        errors = (str(parser.get_error(index)) for index in range(parser.num_errors))
        raise RuntimeError("\n".join(["The model does not parse.", *errors]))
    set_flags(trt, network, config, settings)
    if settings["timing_cache"]:  # It makes the builder pick the tactic that is wrong.
        cache = config.create_timing_cache((HERE / settings["timing_cache"]).read_bytes())
        if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
            raise ValueError("the timing cache is for another GPU or version of TensorRT")
    add_profiles(builder, network, config, settings)
    return accepted(builder.build_serialized_network(network, config), "build the engine")


def set_flags(trt: Any, network: Any, config: Any, settings: dict[str, Any]) -> None:
    asked = settings["builder"]
    switches = {name for name in ("fp16", "bf16", "sparse_weights") if asked.get(name)}
    if hasattr(trt.BuilderFlag, "FP16") and not settings["strongly_typed"]:
        for layer in (each for each in network if each.type.name.endswith("QUANTIZE")):
            types = layer.get_input(0).dtype.name, layer.get_output(0).dtype.name
            switches.add("fp8" if "FP8" in types else "int8")
    for name in switches:
        config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if not asked["tf32"] and hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    if "builder_optimization_level" in asked:
        config.builder_optimization_level = asked["builder_optimization_level"]
    if settings["workspace_bytes"]:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings["workspace_bytes"])
    if settings["by_name"]:
        applier = runpy.run_path(str(HERE / "builder_settings.py"))["apply"]
        applier(trt, network, config, settings["by_name"])


def add_profiles(builder: Any, network: Any, config: Any, settings: dict[str, Any]) -> None:
    with np.load(HERE / "inputs.npz") as feeds:
        for ranges in settings["profiles"]:
            profile = builder.create_optimization_profile()
            for tensor in map(network.get_input, range(network.num_inputs)):
                name = tensor.name
                if tensor.is_shape_tensor:
                    fed = feeds[name].ravel().tolist()
                    profile.set_shape_input(name, *ranges.get(name, [fed] * 3))
                else:
                    profile.set_shape(name, *map(tuple, ranges.get(name, [feeds[name].shape] * 3)))
            config.add_optimization_profile(profile)


def accepted(result: Any, action: str) -> Any:
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {action}. Its log has the reason.")
    return result


def tensorrt(settings: dict[str, Any]) -> Infer | None:
    trt, logger = tensorrt_with_logger(settings["engine"])
    for plugin in settings["plugins"]:
        ctypes.CDLL(plugin)
    for plugin in settings["plugins"][::-1][: settings["dynamic_plugins"]]:
        trt.get_plugin_registry().load_library(plugin)
    trt.init_libnvinfer_plugins(logger, "")
    plan = build(trt, logger, settings)
    return None if settings["build_only"] else Runner(trt, logger, plan, settings["profile"])


class Runner:
    def __init__(self, trt: Any, logger: Any, plan: Any, profile: int) -> None:
        self.trt, self.gpu, self.runtime = trt, Gpu(), trt.Runtime(logger)
        self.engine = accepted(self.runtime.deserialize_cuda_engine(plan), "load the engine")
        self.context = accepted(self.engine.create_execution_context(), "create a context")
        if profile:
            chosen = self.context.set_optimization_profile_async(profile, self.gpu.stream.value)
            accepted(chosen, "select the profile")
        names = list(map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)))
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name).name == "INPUT"]
        self.shapes = shapes = dict.fromkeys((n for n in names if n not in self.inputs), ())
        gpu = self.gpu

        class Allocator(trt.IOutputAllocator):  # An output's shape may depend on the data.
            def reallocate_output(self, name: str, memory: int, size: int, *_: int) -> int:
                return gpu.buffer(name, size)

            reallocate_output_async = reallocate_output

            def notify_shape(self, name: str, shape: Any) -> None:
                shapes[name] = tuple(shape)

        self.allocator = Allocator()
        for name in shapes:
            accepted(self.context.set_output_allocator(name, self.allocator), f"bind {name}")

    def __call__(self, feeds: dict) -> dict:
        arrays = {name: self.encoded(name, feeds[name]) for name in self.inputs}
        for name, array in arrays.items():
            on_host = self.engine.is_shape_inference_io(name)
            address = array.ctypes.data if on_host else self.gpu.put(name, array)
            if tuple(self.context.get_tensor_shape(name)) != array.shape:
                accepted(self.context.set_input_shape(name, array.shape), f"resize {name}")
            accepted(self.context.set_tensor_address(name, address), f"bind {name}")
        self.gpu.call("cuCtxSynchronize")
        accepted(self.context.execute_async_v3(self.gpu.stream.value), "run the engine")
        if status := self.gpu.cuda.cuCtxSynchronize():
            raise RuntimeError(f"The engine's run ended in CUDA error {status}.")
        return {name: self.decoded(name) for name in self.shapes}

    def encoded(self, name: str, value: np.ndarray) -> np.ndarray:
        """Another version may take another type, as TensorRT 8 takes INT64 as INT32."""
        dtype = self.engine.get_tensor_dtype(name)
        wide = dtype.name in ("INT32", "INT64", "FLOAT")
        return np.array(value, self.trt.nptype(dtype) if wide else None, order="C")

    def decoded(self, name: str) -> np.ndarray:
        dtype, shape = self.engine.get_tensor_dtype(name), self.shapes[name]
        if dtype.name == "BF16":
            bits = self.gpu.get(name, np.empty(shape, np.uint16))
            return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return self.gpu.get(name, np.empty(shape, self.trt.nptype(dtype)))


def onnxruntime(settings: dict[str, Any]) -> Infer:
    import onnxruntime as ort

    options, provider = ort.SessionOptions(), settings["provider"]
    given = dict(settings["provider_options"])
    providers: Any = ["CPUExecutionProvider"]
    if provider == "TensorrtExecutionProvider":
        if settings["timing_cache"]:  # The provider takes a folder, and a file named for the GPU.
            folder = tempfile.mkdtemp()
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            name = f"{provider}_cache_sm{settings['capability']}.timing"
            shutil.copyfile(HERE / settings["timing_cache"], os.path.join(folder, name))
            given.update(trt_timing_cache_enable="True", trt_timing_cache_path=folder)
        if settings["plugins"]:
            given.setdefault("trt_extra_plugin_lib_paths", ";".join(settings["plugins"]))
        providers = [(provider, given), "CUDAExecutionProvider"]
    elif provider:
        options.add_provider_for_devices(devices_of(ort, provider), given)
        providers = None
    else:
        for plugin in settings["plugins"]:
            options.register_custom_ops_library(plugin)
    session = ort.InferenceSession(str(HERE / "model.onnx"), options, providers, enable_fallback=0)
    if provider and provider not in session.get_providers():
        raise ImportError(f"ONNX Runtime could not load {provider}")
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds)))


@functools.lru_cache(None)
def devices_of(ort: Any, provider: str) -> list:
    """A provider's library can be registered only once."""
    plugin = importlib.import_module("onnxruntime_ep_nv_tensorrt_rtx")
    ort.register_execution_provider_library(provider, plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    if not devices:
        raise OSError(f"{provider} finds no GPU that it supports")
    return devices[:1]


def differs(expected: np.ndarray, actual: np.ndarray, atol: float) -> str:
    if expected.shape != actual.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    wrong = expected != actual
    if expected.dtype.kind == "f":
        wrong = ~np.isclose(actual.astype(np.float64), expected, 0, atol, equal_nan=True)
    if not np.any(wrong):
        return ""
    at = np.unravel_index(np.argmax(wrong), expected.shape)
    return f"has {np.sum(wrong)} wrong elements, such as {actual[at]} for {expected[at]}"


def results(infer: Infer, feeds: dict, settings: dict[str, Any]) -> Iterator[dict]:
    """Runs back to back, since a pause can hide a race. A repeat of the first result is skipped."""
    first = infer(feeds)
    yield first
    runs, end = 1, time.monotonic() + settings["seconds"]
    while runs < settings["runs"] or time.monotonic() < end:
        runs, again = runs + 1, infer(feeds)
        if any(again[name].tobytes() != first[name].tobytes() for name in settings["atol"]):
            yield again


def copy_plainly(source: IO[bytes], target: IO[bytes]) -> None:
    """Drops escape codes and control characters: an engine may quote any name in the model."""
    for line in source:
        text = ESCAPE_CODE.sub("", line.decode("utf-8", "replace"))
        hidden = ("Cc", "Cf", "Zl", "Zp")
        kept = (c for c in text if c in "\t\n" or unicodedata.category(c) not in hidden)
        target.write("".join(kept).encode())
        target.flush()


@contextlib.contextmanager
def plain_output(stream: Any) -> Iterator[None]:
    """Through another process, which still prints an engine's last words after a crash."""
    number = stream.fileno()
    stream.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)
    command = [sys.executable, __file__, "--copy-plainly"]
    reading, writing = os.pipe()
    copier = subprocess.Popen(command, stdin=reading, stdout=number, start_new_session=True)
    os.dup2(writing, number)
    os.close(reading)
    os.close(writing)
    try:
        yield
    finally:
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
        os.dup2(os.open(os.devnull, os.O_WRONLY), number)
        with contextlib.suppress(subprocess.TimeoutExpired):  # The engine's child may hold it.
            copier.wait(5)


def cannot_tell(reason: object) -> int:
    print(f"Cannot tell: {reason}")
    return 2


def reproduce() -> int:
    settings = json.loads((HERE / "settings.json").read_text(encoding="utf-8"))
    feeds, expected = (dict(np.load(HERE / name)) for name in ("inputs.npz", "expected.npz"))
    for needed in (HERE / "model.onnx", *settings["plugins"]):
        os.stat(needed)
    if not settings["fails"]:  # Then a hang is not this bug, so stop before faulthandler exits 1.
        late = 0.9 * settings["timeout_seconds"]
        timer = threading.Timer(late, lambda: os._exit(cannot_tell("the engine takes too long")))
        timer.daemon = True
        timer.start()
    faulthandler.dump_traceback_later(settings["timeout_seconds"], exit=True)
    try:
        for _ in range(settings["builds"]):
            infer = (tensorrt if settings["engine"].startswith("tensorrt") else onnxruntime)(
                settings
            )
            if infer:
                for actual in results(infer, feeds, settings):
                    for name, atol in settings["atol"].items():
                        if problem := differs(expected[name], actual[name], atol):
                            print(f"BUG: {name} {problem}")
                            return 1
    except Exception as error:
        if isinstance(error, OWN_ERRORS) or not settings["fails"]:
            raise
        print(f"BUG: {error}")
        return 1
    print("No bug here.")
    return 0


def main() -> int:
    if sys.argv[1:] == ["--copy-plainly"]:
        copy_plainly(sys.stdin.buffer, sys.stdout.buffer)
        return 0
    with plain_output(sys.stdout), plain_output(sys.stderr):
        try:
            if sys.argv[1:]:  # The number of a GPU, of those that are visible.
                visible = os.environ.get("CUDA_VISIBLE_DEVICES")
                chosen = visible.split(",")[int(sys.argv[1])] if visible else sys.argv[1]
                os.environ["CUDA_VISIBLE_DEVICES"] = chosen
            return reproduce()
        except (Exception, SystemExit) as error:
            return cannot_tell(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:  # Nothing can be printed, and Python would exit with 1.
        sys.exit(2)
