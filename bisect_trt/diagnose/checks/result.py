"""How one check ended on one input."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_trt.core.findings import CheckState, Conversion, Covered, Quantisation, Reach
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.locate.stretches import Growth
from bisect_trt.diagnose.reproduce.closer_look import CloserLook
from bisect_trt.diagnose.reproduce.observe import ModelRun


@dataclass(frozen=True, eq=False)
class CheckResult:
    """What one check found on one input.

    One that passed may say how small a fault it would have seen, which is its `reach`. One that
    failed or was not done says why.
    """

    state: CheckState
    run: ModelRun | None = None  # The input that it is about, if it is about one.
    reason: str = ""  # A sentence, unless it passed.
    next_step: str = ""
    check: str = ""  # The table fills in these two.
    subject: Subject | None = None

    fault: Fault | None = None  # The cause, where the check itself has established it.
    look: CloserLook | None = None  # The stretches that failed, for the search to start from.
    waived: bool = False  # Not done, since the user asked for a build alone.
    cut_short: bool = False  # Not done, since a limit or an error ended the work.

    # What the report tells of it.
    covered: tuple[str, Covered] | None = None  # The input, in full and in brief.
    reach: Reach | None = None
    growth: Growth | None = None
    cost: Quantisation | None = None
    conversion: Conversion | None = None
    cautions: tuple[str, ...] = ()  # Warnings that are not true of a model which `fix` writes.

    @property
    def shows_symptom(self) -> bool:
        """It failed, and the cause is still to be found."""
        return self.state == "failed" and self.fault is None
