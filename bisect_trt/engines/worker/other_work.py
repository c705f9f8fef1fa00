"""Keeps a second CUDA context busy, so that the GPU interrupts an engine as it does when shared.

That brings out races which an idle GPU never shows. Work on another stream does not.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from typing import Iterator

from .gpu import load_driver

_EMPTY_KERNEL = b".version 6.3\n.target sm_50\n.address_size 64\n.visible .entry idle() { ret; }\n"
_PAUSE_SECONDS = 2e-4
_MOST_SECONDS_TO_START = 30.0


@contextlib.contextmanager
def other_work() -> Iterator[None]:
    """Does nothing where the driver allows no second context."""
    started, over = threading.Event(), threading.Event()
    thread = threading.Thread(target=_work, args=(started, over), daemon=True)
    thread.start()
    started.wait(_MOST_SECONDS_TO_START)
    try:
        yield
    finally:
        over.set()
        thread.join()


def _work(started: threading.Event, over: threading.Event) -> None:
    cuda, context = load_driver(), ctypes.c_void_p()
    if cuda is None or cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0):
        started.set()
        return
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    failed = cuda.cuModuleLoadData(ctypes.byref(module), _EMPTY_KERNEL)
    failed = failed or cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"idle")
    started.set()
    while not failed and not over.wait(_PAUSE_SECONDS):
        failed = cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        failed = failed or cuda.cuCtxSynchronize()
    cuda.cuCtxDestroy_v2(context)
