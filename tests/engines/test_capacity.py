import math
from pathlib import Path

import pytest

from bisect_trt.engines import capacity
from bisect_trt.engines.capacity import free_memory, in_memory, workers_that_fit

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/jobs/ours",
    "sys/fs/cgroup/jobs/ours/memory.max": "max",
    "sys/fs/cgroup/jobs/memory.max": 4 * GIB,
    "sys/fs/cgroup/jobs/memory.stat": f"anon {GIB}\nfile {2 * GIB}",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/ours",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
}


@pytest.mark.parametrize(("files", "free"), [({}, 8), (V2, 3), (V1_IN_A_CONTAINER, 2)])
def test_free_memory_is_the_least_that_the_machine_and_each_cgroup_leave(tmp_path, files, free):
    for name, content in {"proc/meminfo": f"MemAvailable: {8 << 20} kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_memory(tmp_path) == free * GIB


def test_a_system_that_tells_nothing_sets_no_limit_and_gets_one_worker(tmp_path):
    assert free_memory(tmp_path) == math.inf
    assert workers_that_fit(tmp_path / "m.onnx", math.inf) == 1


def test_the_limit_bounds_the_workers(tmp_path):
    fit = [workers_that_fit(tmp_path / "m.onnx", size * GIB, wanted=4) for size in (1, 12, 100)]
    assert fit == [1, 2, 4]


def test_the_innermost_mount_says_whether_a_folder_is_in_memory(tmp_path):
    (mounts := tmp_path / "mounts").write_text("a / ext4 rw\nb /m tmpfs rw\nc /m/disk xfs rw\n")
    assert [in_memory(Path(p), mounts) for p in ("/mx", "/m/x", "/m/disk/x")] == [0, 1, 0]


def test_a_large_model_gets_one_worker_unless_more_are_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "cores", lambda: 16)
    monkeypatch.setattr(capacity, "LARGE_WEIGHTS", 100)
    assert workers_that_fit(tmp_path / "m.onnx", 100 * GIB) == 4
    (tmp_path / "m.onnx.data").write_bytes(bytes(100))
    assert [workers_that_fit(tmp_path / "m.onnx", 100 * GIB, n) for n in (0, 2)] == [1, 2]
