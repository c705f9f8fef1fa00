"""From a diagnosed problem to the draft that passes the verifier, if there is one."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.core.experiment import Status
from bisect_trt.diagnose.explain import conversion
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import Setup, WholeModel
from bisect_trt.fix.draft import Drafter
from bisect_trt.fix.protection import Protection
from bisect_trt.fix.search import Search
from bisect_trt.fix.verifiable import check_verifiable
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.session.start import Session


class Solver:
    """The verifier, drafter and search of one model. Making it grades the model as it is."""

    def __init__(
        self, model: WholeModel, session: Session, record: Record, also: Sequence[Setup] = ()
    ) -> None:
        """`also` holds inputs of our making on which an earlier fix has failed."""
        record.step("check the original")
        self.problem = problem = model.problem
        # The timing cache in the problem's config has dealt with a bad tactic.
        found = [f for f in record.findings().findings if f.kind != "tactic"]
        too_far = [f for f in found if f.cause == conversion.CAUSE]  # `LimitSearch` sees to it.
        self.findings = findings = [f for f in found if f not in too_far]
        self.verifier = verifier = Verifier(model, session)
        expected = verifier.inputs[0].trial.expected
        check_verifiable(problem, list(expected.survey.gaps))
        verifier.reruns.expect(findings)
        named = any(finding.nodes for finding in findings)
        self.original = GradedDraft(
            *verifier.begin(faulty=any(f.nodes and not f.rate for f in findings))
        )
        verifier.inputs += [Input(setup, model.trial_of(setup), given=False) for setup in also]
        if expected.low_precision:
            record.step("ranges")
        self.protection = Protection(problem, [each.trial for each in verifier.inputs], session)
        self.drafter = Drafter(problem, session, expected.facts, self.protection)
        safe = self.protection(problem.graph)
        self.is_right = self.original.grade.passed and not (safe or named or too_far)
        self.search = Search(self.drafter, verifier, session, record, set(safe.wide))

    def solve(self) -> GradedDraft | None:
        if self._may_need_no_remedy() and (result := self.search.converted_only()):
            return result
        return self.search.run(self.original, self.findings)

    def _may_need_no_remedy(self) -> bool:
        """Whether the nodes that every draft keeps in FP32 may be all that it takes."""
        if self.original.grade.passed and not any(finding.nodes for finding in self.findings):
            return True
        of_types = all(f.kind == "precision" and f.cause != "saturation" for f in self.findings)
        builds = self.original.grade.status in (Status.RAN, Status.BUILT)
        return builds and of_types and bool(self.protection(self.problem.graph))
