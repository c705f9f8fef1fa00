"""Which rows ask Ray for a GPU, on a stand-in for a cluster that may scale up from zero."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bisect_trt.sweep.cluster import run_on_ray
from bisect_trt.sweep.job import RowJob, RowResult
from bisect_trt.sweep.plan import Row


class Ray:
    """A task that asks for a GPU waits for good, unless the cluster grows."""

    def __init__(self, kind):
        self.grows, self.rows, self.cancelled = kind == "grows", [], []
        node = SimpleNamespace(is_head=lambda: kind == "ours")
        self._private = SimpleNamespace(worker=SimpleNamespace(_global_node=node))
        self.init = self.shutdown = lambda *arguments, **named: None
        self.cluster_resources = lambda: {"CPU": 2}
        self.cancel, self.get = self.cancelled.append, lambda task: RowResult()

    def remote(self, num_gpus, **options):
        def start(*job):
            self.rows += [num_gpus for _ in job]
            return num_gpus, len(self.rows)

        return lambda function: SimpleNamespace(remote=start)

    def wait(self, tasks, timeout):
        return [task for task in tasks if self.grows or not task[0]], []


@pytest.mark.parametrize(
    ("kind", "flags", "gpus", "messages"),
    [
        ("grows", "", 1, 1),
        ("grows", "--candidate=onnxruntime-tensorrt", 1, 1),
        ("grows", "--candidate=tensorrt --build-only", 1, 1),
        ("grows", "--candidate=onnxruntime --reference=cuda", 1, 1),
        ("grows", "--candidate=onnxruntime", 0, 0),
        ("grows", "--candidate=tensorrt-rtx --build-only", 0, 0),
        ("grows", "--via=env", 0, 0),
        ("fixed", "", 0, 2),
        ("ours", "", 0, 0),
    ],
)
def test_a_row_that_needs_a_gpu_gets_one_if_one_can_come(monkeypatch, kind, flags, gpus, messages):
    monkeypatch.setitem(sys.modules, "ray", ray := Ray(kind))
    job, told = RowJob(Path(), Row("m.onnx", flags=tuple(flags.split()))), []
    assert list(run_on_ray([job], "", told.append)) == [(job, RowResult())]
    assert (ray.rows, len(told), len(ray.cancelled)) == ([gpus], messages, kind == "fixed")
