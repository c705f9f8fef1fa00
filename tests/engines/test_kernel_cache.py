"""Workers merge the kernels that the others have compiled."""

import json
import os

from bisect_trt.engines.worker import kernel_cache
from bisect_trt.engines.worker.kernel_cache import KernelCache


class Runtime:
    """An engine with its runtime configuration. As in TensorRT-RTX, `deserialize` adds."""

    def __init__(self, *kernels):
        self.kernels, self.compiled = set(kernels), set()

    def create_runtime_cache(self):
        return Cache()

    def set_runtime_cache(self, cache):
        self.cache = cache

    def create_execution_context(self, config):
        self.compiled = self.kernels - self.cache
        self.cache |= self.kernels
        return self


class Cache(set):
    def serialize(self):
        return json.dumps(sorted(self)).encode()

    def deserialize(self, content):
        self.update(json.loads(content))


def test_no_worker_compiles_a_kernel_that_another_has(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_WORTH_SHARING_SECONDS", -1)
    workers = []
    for number in range(3):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda number=number: number)
            workers.append(KernelCache(str(tmp_path / "[1.6]")))

    def compiled(worker, *kernels):
        runtime = Runtime(*kernels)
        return workers[worker].create_context(runtime, runtime).compiled

    assert compiled(0, "a") == {"a"}
    assert compiled(1, "a", "b") == {"b"}
    assert compiled(0, "b", "c") == {"c"}
    assert compiled(2, "a", "b", "c", "d") == {"d"}
