"""From a diagnosed problem to the draft that passes the verifier, if there is one."""

from __future__ import annotations

from bisect_trt.diagnose.classify.overflows import forced_by_range
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.draft import Drafter
from bisect_trt.fix.search import Search
from bisect_trt.fix.verifier import Result, Verifier
from bisect_trt.session.start import Session


class Solver:
    """The verifier, drafter and search of one model. Making it grades the model as it is."""

    def __init__(self, model: WholeModel, session: Session, record: Record) -> None:
        record.step("check the original")
        self.problem = problem = model.problem
        # The timing cache in the problem's config has dealt with a bad tactic.
        self.findings = findings = [f for f in record.findings().findings if f.kind != "tactic"]
        self.verifier = verifier = Verifier(model, session)
        expected = verifier.inputs[0].trial.expected
        _check_verifiable(problem, list(expected.survey.gaps))
        self.drafter = Drafter(problem, session, expected.facts)
        verifier.expect([finding.rate for finding in findings if finding.rate])
        named = any(finding.nodes for finding in findings)
        self.original = Result(*verifier.begin(any(f.nodes and not f.rate for f in findings)))
        forced: set[str] = set()
        if expected.low_precision:
            record.step("ranges")
            nodes = forced_by_range([check.trial for check in verifier.inputs])
            forced = {problem.graph.nodes[index].name for index in nodes}
        self.is_right = self.original.grade.passed and not forced and not named
        self.search = Search(self.drafter, verifier, session, record, forced)

    def solve(self) -> Result | None:
        if self.is_right:
            return self.search.converted_only()
        return self.search.run(self.original, self.findings)


def _check_verifiable(problem: Problem, gaps: list[str]) -> None:
    graph = problem.graph
    if unjudged := [*gaps, *(graph.nodes[index].name for index in sorted(graph.random))]:
        raise InconclusiveError(
            f"No fix can be verified, since the reference cannot repeat {listing(unjudged)}.",
            "Export the model without plugins and random operators, or cut it before them.",
        )
    if problem.unhonoured:
        raise InconclusiveError(
            f"No fix can be verified, since our build lacks {listing(problem.unhonoured)}.",
            "Leave those flags out of --trtexec.",
        )
