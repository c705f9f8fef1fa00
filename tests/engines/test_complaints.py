import pytest

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.engines.complaints import reason_first


@pytest.mark.parametrize(
    ("said", "first_line"),
    [
        ("Invalid Node - /a/Range\nThe reason.", "The reason."),
        ("Invalid Node - /a/Range\n", "Invalid Node - /a/Range"),
        ("The reason.\nInvalid Node - b\nA later one.", "The reason."),
    ],
)
def test_the_reason_comes_first_however_often_it_is_asked_for(said, first_line):
    once = reason_first(Outcome(Status.BUILD_ERROR, message=said))
    assert once.message.splitlines()[0] == first_line
    assert reason_first(once).message == once.message
