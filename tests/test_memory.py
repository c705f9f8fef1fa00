"""--max-memory: what it shares out, and when it refuses."""

import re

import pytest

from bisect_trt.errors import InconclusiveError
from bisect_trt.memory import Memory
from bisect_trt.options import parse_size
from tests.support import ON_ORT

MIB = 1 << 20


def test_256_small_tensors_can_be_marked_unless_the_limit_or_a_large_tensor_takes_the_room():
    assert Memory(8192 * MIB).for_marks(4 * MIB) == 256 * 4 * MIB
    assert Memory(8192 * MIB).for_marks(96 * MIB) == 5 * 96 * MIB
    assert Memory(1024 * MIB).for_marks(4 * MIB) == 64 * 4 * MIB


@pytest.mark.parametrize("sizes", [(1, 3, 0), (100, 2500, 0), (4, 20000, 3000), (2000, 9000, 10)])
def test_the_limit_that_the_message_suggests_is_enough(sizes):
    sizes = [size * MIB for size in sizes]
    with pytest.raises(InconclusiveError) as refused:
        Memory(100 * MIB, given=True).check(*sizes)
    suggested = re.search(r"--max-memory (\w+)", refused.value.next_step)[1]
    Memory(parse_size(suggested), given=True).check(*sizes)


def test_a_limit_that_is_too_small_is_inconclusive_and_says_what_would_do(run_fixture):
    result = run_fixture("sign_flip", *ON_ORT, "--max-memory", "64M")
    assert result.status == 3 and not result.json["findings"]
    assert "memory limit of 64 MiB is too small" in result.text
    assert "--max-memory 448M or more" in result.text


def test_an_engine_that_takes_more_than_the_limit_is_a_warning():
    assert "took 900 MiB" in Memory(1024 * MIB, given=True).exceeded_by(900 * MIB)
    assert not Memory(1024 * MIB, given=True).exceeded_by(700 * MIB)
    assert not Memory(1024 * MIB).exceeded_by(900 * MIB)
