"""Asks the CUDA driver which GPU this process would use."""

from __future__ import annotations

import ctypes
import os
import sys

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def use_gpu(number: int) -> None:
    """Makes this one of the visible GPUs the only one. It must come before any use of CUDA."""
    if number:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = [str(number)] if visible is None else visible.split(",")[number : number + 1]
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(chosen)


def describe_gpu() -> dict[str, str]:
    """`gpu` and `driver`, or else `cannot_run` with the reason."""
    cuda = load_driver()
    if cuda is None:
        return {"cannot_run": "no NVIDIA driver is installed"}
    device = ctypes.c_int()
    status = cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0)
    if status:
        return {"cannot_run": f"the NVIDIA driver finds no usable GPU (CUDA error {status})"}

    name = ctypes.create_string_buffer(256)
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDriverGetVersion(ctypes.byref(version))
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return {
        "gpu": f"{name.value.decode(errors='replace')} (sm_{major.value}{minor.value})",
        "driver": cuda_version(version.value),
    }


def cuda_version(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def driver_release() -> str:
    """As `nvidia-smi` shows it. Empty where there is no NVML, as on older Jetsons."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return ""
    release = ctypes.create_string_buffer(96)
    if not nvml.nvmlInit_v2():
        nvml.nvmlSystemGetDriverVersion(release, len(release))
        nvml.nvmlShutdown()
    return release.value.decode(errors="replace")


def count_gpus() -> int:
    cuda, count = load_driver(), ctypes.c_int()
    failed = cuda is None or cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
