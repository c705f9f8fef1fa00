"""--max-memory: what it shares out, and when it refuses."""

import re

import numpy as np
import pytest

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.options import parse_size
from bisect_trt.errors import UnfitError
from bisect_trt.system.memory import Memory
from bisect_trt.trial import SearchOptions
from fixtures.builder import Builder
from tests.simulation.harness import simulate
from tests.support import ON_ORT, TamperedEngine

MIB = 1 << 20


def test_256_small_tensors_can_be_marked_unless_the_limit_or_a_large_tensor_takes_the_room():
    assert Memory(8192 * MIB).for_marks(4 * MIB) == 256 * 4 * MIB
    assert Memory(8192 * MIB).for_marks(96 * MIB) == 5 * 96 * MIB
    assert Memory(1024 * MIB).for_marks(4 * MIB) == 64 * 4 * MIB


@pytest.mark.parametrize("sizes", [(1, 0, 0), (100, 0, 500), (4, 3000, 0), (2000, 10, 0)])
def test_the_limit_that_the_message_suggests_is_enough(sizes):
    sizes = [size * MIB for size in sizes]
    with pytest.raises(UnfitError) as refused:
        Memory(100 * MIB, given=True).check(*sizes)
    suggested = re.search(r"--max-memory (\w+)", refused.value.next_step)[1]
    Memory(parse_size(suggested), given=True).check(*sizes)


def test_a_limit_that_is_too_small_is_inconclusive_and_says_what_would_do(run_fixture):
    result = run_fixture("sign_flip", *ON_ORT, "--max-memory", "64M")
    assert result.status == 3 and not result.json["findings"]
    assert "memory limit of 64 MiB is too small" in result.text
    assert "--max-memory 512M or more" in result.text


def test_an_engine_that_takes_more_than_the_limit_is_a_warning():
    assert "took 900 MiB" in Memory(1024 * MIB, given=True).exceeded_by(900 * MIB)
    assert not Memory(1024 * MIB, given=True).exceeded_by(700 * MIB)
    assert not Memory(1024 * MIB).exceeded_by(900 * MIB)


def test_stretches_that_do_not_fit_stop_the_run_and_are_not_thinned(monkeypatch):
    monkeypatch.setattr("bisect_trt.system.memory._PROCESS", 0)
    b, engine = Builder(), TamperedEngine()
    engine.info = EngineInfo("coarse", float32_bits=10)
    model = b.model(b.dense_blocks(b.input("x", (1024, 8)), 8, 12))
    feeds = {"x": b.random(1024, 8).astype(np.float32)}

    def within(tensors):
        memory = Memory(tensors * feeds["x"].nbytes, given=True)
        return simulate(model, feeds, engine, options=SearchOptions(memory=memory))

    roomy, tight = within(24), within(12)
    assert roomy.verdict == "agree" and roomy.reach.stretches == 13
    assert tight.verdict == "inconclusive" and "must mark" in tight.summary
