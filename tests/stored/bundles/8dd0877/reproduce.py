"""Runs model.onnx from this folder and compares it with expected.npz.

Exits with 1 while the bug exists, 0 once it is fixed, and 2 if this machine cannot tell.
Needs NumPy, and either Polygraphy with TensorRT or ONNX Runtime: see settings.json.
"""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any, Callable

import numpy as np

HERE = Path(__file__).resolve().parent
Infer = Callable[[dict], dict]


def tensorrt(settings: dict[str, Any]) -> Infer | None:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(settings["engine"] == "tensorrt-rtx"))
    trt = importlib.import_module(settings["engine"].replace("-", "_"))
    from polygraphy.backend import trt as backend
    from polygraphy.common import FormattedArray

    options: dict[str, Any] = dict(settings["builder"], profiles=[])
    for ranges in settings["profiles"]:
        options["profiles"].append(backend.Profile())
        for name, bounds in ranges.items():
            options["profiles"][-1].add(name, *map(tuple, bounds))
    if settings["workspace_bytes"]:
        options["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: settings["workspace_bytes"]}
    backend.load_plugins(settings["plugins"])
    typed = settings["strongly_typed"]
    network = backend.network_from_onnx_path(str(HERE / "model.onnx"), strongly_typed=typed)
    plan = backend.engine_bytes_from_network(network, backend.CreateConfig(**options))
    if settings["build_only"]:
        return None
    engine = backend.engine_from_bytes(plan)
    runner = backend.TrtRunner(engine, optimization_profile=settings["profile"] or None)
    runner.activate()

    def decode(name: str, raw: Any) -> np.ndarray:
        data, dtype = np.asarray(raw.array), engine.get_tensor_dtype(name)
        if dtype.name == "BF16":
            return (
                (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(raw.shape)
            )
        return data.view(trt.nptype(dtype)).reshape(raw.shape)

    def infer(feeds: dict) -> dict:
        raw = {n: FormattedArray(v.reshape(-1).view(np.uint8), v.shape) for n, v in feeds.items()}
        outputs = runner.infer(raw, check_inputs=False, return_raw_buffers=True)
        return {name: decode(name, value) for name, value in outputs.items()}

    return infer


def onnxruntime(settings: dict[str, Any]) -> Infer:
    import onnxruntime as ort

    options, providers = ort.SessionOptions(), ["CPUExecutionProvider"]
    provider, provider_options = settings["provider"], settings["provider_options"]
    if provider == "TensorrtExecutionProvider":
        providers = [(provider, provider_options)]  # type: ignore[list-item]
    elif provider:
        plugin = importlib.import_module("onnxruntime_ep_nv_tensorrt_rtx")
        ort.register_execution_provider_library(provider, plugin.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
        options.add_provider_for_devices(devices[:1], provider_options)
        providers = []
    session = ort.InferenceSession(str(HERE / "model.onnx"), options, providers or None)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds)))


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


def main() -> int:
    settings = json.loads((HERE / "settings.json").read_text(encoding="utf-8"))
    feeds, expected = (dict(np.load(HERE / name)) for name in ("inputs.npz", "expected.npz"))
    faulthandler.dump_traceback_later(settings["timeout_seconds"], exit=True)
    try:
        for _ in range(settings["builds"]):
            infer = (tensorrt if settings["engine"].startswith("tensorrt") else onnxruntime)(
                settings
            )
            for _ in range(settings["runs"]):
                actual = infer(feeds) if infer else {}
                for name, atol in settings["atol"].items():
                    if problem := differs(expected[name], actual[name], atol):
                        print(f"BUG: {name} {problem}")
                        return 1
    except Exception as error:
        if isinstance(error, (ImportError, OSError)) or not settings["fails"]:
            print(f"Cannot tell: {error}")
            return 2
        print(f"BUG: {error}")
        return 1
    print("No bug here.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
