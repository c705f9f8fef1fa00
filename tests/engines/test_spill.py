"""What does not fit in memory goes to files, and nothing else changes."""

import os
import sys
import time

import ml_dtypes
import numpy as np
import pytest

from bisect_trt.core.experiment import Experiment
from bisect_trt.engines import process
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.engines.worker import wire
from bisect_trt.engines.worker.heap import resident
from bisect_trt.engines.worker.spill import Room
from bisect_trt.engines.worker.tally import Tally
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Question
from tests.support import parse

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_a_room_spills_what_does_not_fit_until_there_is_space_again():
    room, values = Room(300_000), np.arange(100_001).astype(ml_dtypes.bfloat16)
    first, second = room.hold(values.copy()), room.hold(values[::-1])
    assert first.flags.owndata and room.hold(first) is first
    assert not second.flags.writeable and np.array_equal(second, values[::-1])
    del first
    assert room.hold(values) is values


@on_linux
def test_many_spilled_tensors_keep_few_files_open_and_none_once_they_are_gone():
    room, before = Room(0), len(os.listdir("/proc/self/fd"))
    spilled = [room.hold(np.full(70_001, number, np.uint8)) for number in range(200)]
    assert all((each == number).all() for number, each in enumerate(spilled))
    assert len(os.listdir("/proc/self/fd")) <= before + 3
    del spilled
    assert len(os.listdir("/proc/self/fd")) <= before + 1


@on_linux
def test_the_pages_of_a_spilled_tensor_leave_memory_after_it_is_read():
    before = resident().mapped
    spilled = Room(0).hold(np.ones(80 << 20, np.uint8))
    assert spilled.min() == 1
    give_up = time.monotonic() + 30
    while resident().mapped > before + (48 << 20):
        assert time.monotonic() < give_up
        time.sleep(0.01)
    assert spilled.min() == 1


def test_the_reference_gives_the_same_with_every_tensor_spilled(tmp_path):
    nodes = "p = MatMul(x, w)  f = Floor(p)  y = Add(f, p)"
    text = f"g (float[600,32] x, float[32,32] w) => (y) {{ {nodes} }}"
    reference = Interpreter(Graph(parse(text), tmp_path), Kernels(), 10)
    rng = np.random.default_rng(0)
    feeds = {n: rng.standard_normal((rows, 32), np.float32) for n, rows in (("x", 600), ("w", 32))}
    asked = Experiment(frozenset(range(3)), ("p", "y"), feeds), Question(rounded_runs=3)
    held, spilled = reference(*asked), reference(*asked, Room(0).hold)
    assert not spilled.tensors["y"].flags.writeable and held.envelopes["y"].pushed_worst
    np.testing.assert_equal(spilled.tensors, held.tensors)
    np.testing.assert_equal(vars(spilled.envelopes["y"]), vars(held.envelopes["y"]))


def test_a_tally_keeps_the_same_results_with_no_room():
    def tally(*held):
        kept = Tally(12, 0, {"y": np.zeros(10_000)}, *held)
        for value in (0, 1, 2, 1, 3, 4, 5, 6, 9, 7, 0):
            kept.add({"y": np.full(10_000, float(value))})
        return [result["y"][-1] for result in kept.results], kept.counts

    assert tally(0) == tally() == ([0, 1, 2, 3, 4, 5, 6, 9], [3, 2, 1, 1, 1, 1, 1, 1])


def test_small_replies_go_to_a_file_once_many_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_small_replies", Room(1 << 20))
    sent = [np.full(100_000, number, "f") for number in range(4)]
    kept = [process.read_tensors(wire.write(f"{tmp_path}/r", {"y": y}))["y"] for y in sent]
    np.testing.assert_array_equal(kept, sent)
    assert [each.base.flags.owndata for each in kept] == [True, True, False, False]
    assert not any(each.flags.writeable for each in kept)
