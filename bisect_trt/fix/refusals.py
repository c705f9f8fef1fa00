"""Changes a model that the engine refuses, one remedy at a time, until the engine takes it.

What a remedy leaves may be refused in turn. If no other remedy does better, it gets a remedy of its
own. When some nodes have none left, the search goes back to the remedy that made them, past all
that have nothing to do with them. If they are the user's own nodes, no remedy elsewhere can help,
and the search ends.

Invariant: every plan on the stack equals the original on the reference.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from bisect_trt.core.experiment import Status
from bisect_trt.core.findings import Finding
from bisect_trt.fix.draft import Draft, Drafter
from bisect_trt.fix.remedy import Plan, Remedy
from bisect_trt.fix.suggest import barriers, changes_of, names_in
from bisect_trt.fix.unfixable_sizes import unfixable_nodes
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.grade import Grade, GradedDraft
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.sized import picks_rows

REFUSED = (Status.PARSE_ERROR, Status.BUILD_ERROR)
# The longest chain that we know of, for a dynamically quantised MatMul, has five remedies.
_MOST_TRIES_A_FINDING = 24


@dataclass(frozen=True, eq=False)
class Refusal:
    """Nodes that the engine will not take, for one reason."""

    nodes: tuple[str, ...]
    hidden_by: tuple[str, ...] = ()

    @classmethod
    def of(cls, finding: Finding, grade: Grade) -> Refusal:
        """The parser may object to just a quantiser that came along with the finding's nodes."""
        named = tuple(n.name for n in finding.nodes if n.supporting and n.name in grade.named)
        return cls(named or names_in(finding), finding.hidden_by)


@dataclass(frozen=True, eq=False)
class _Choice:
    """A plan, what is refused under it, and the remedies for that which are still untried."""

    plan: Plan
    refusal: Refusal
    waiting: Sequence[Refusal]  # Known to be refused too, and not yet treated.
    remedies: Iterator[Remedy]
    result: GradedDraft | None
    unfinished: list[GradedDraft] = field(
        default_factory=list
    )  # Tried, and left something refused.


class RefusalSearch:
    """Gives the drafts that build. What they compute is for the caller to judge."""

    def __init__(
        self,
        drafter: Drafter,
        verifier: Verifier,
        diagnose: Callable[[GradedDraft], Sequence[Finding]],
        give_up: Callable[[Draft, Grade], object],
    ) -> None:
        """`give_up` is told of each draft that leads nowhere."""
        self.stuck_at: tuple[str, ...] = ()  # The nodes at which the search ended.
        # One of them picks rows, and no barrier or build flag makes an engine take that.
        self.is_hopeless = False
        self._drafter = drafter
        self._verifier = verifier
        self._diagnose = diagnose
        self._give_up = give_up

    def drafts(self, base: GradedDraft, findings: Sequence[Finding]) -> Iterator[GradedDraft]:
        """Yields changed drafts that build. Asking for another says that the last would not do."""
        known = [Refusal.of(finding, base.grade) for finding in findings] or self._refused(base)
        # These seldom have a remedy, and then nothing that is spent on the others can help.
        picking = [each for each in known if _picks_rows(each, self._graph(base.draft.plan))]
        known.sort(key=lambda each: each not in picking)
        if picking and (stuck := unfixable_nodes(self._verifier.inputs[0].trial)):
            self.stuck_at, self.is_hopeless = stuck, True
            return
        stack = [self._choice(base.draft.plan, known, None)] if known else []
        tries = _MOST_TRIES_A_FINDING * len(known)
        while stack and tries:
            top = stack[-1]
            if (remedy := next(top.remedies, None)) is not None:
                if (draft := self._drafter.draft((*top.plan, remedy))) is None:
                    continue
                tries -= 1
                result = GradedDraft(draft, self._verifier.first(draft))
                if result.grade.status not in REFUSED:
                    yield result
                elif top.waiting and not self._newly_named(result, top):
                    self._build_on(result, stack)
                else:
                    top.unfinished.append(result)
            elif top.unfinished:
                # A remedy that leaves the same operator refused has achieved least.
                top.unfinished.sort(key=lambda each: self._keeps_operator(each, top))
                self._build_on(top.unfinished.pop(0), stack)
            else:
                self._go_back(stack)

    def _build_on(self, result: GradedDraft, stack: list[_Choice]) -> None:
        likeness = self._verifier.likeness(result.draft)
        self._drafter.learn_ranks(likeness.ranks)
        if likeness.objection:
            self._give_up(result.draft, Grade(Status.BUILT, likeness.objection))
        elif refusals := self._refused(result, stack[-1]):
            stack.append(self._choice(result.draft.plan, refusals, result))
        else:
            self._give_up(result.draft, result.grade)

    def _keeps_operator(self, result: GradedDraft, last: _Choice) -> bool:
        nodes = all_nodes(self._graph(last.plan).nodes)
        before = {node.op_type for node in nodes if node.name in last.refusal.nodes}
        return any(node.op_type in before for node in self._newly_named(result, last))

    def _newly_named(self, result: GradedDraft, last: _Choice | None) -> list[onnx.NodeProto]:
        expected = {name for refusal in (last.waiting if last else ()) for name in refusal.nodes}
        new = result.grade.named - expected
        return [n for n in all_nodes(self._graph(result.draft.plan).nodes) if n.name in new]

    def _choice(
        self, plan: Plan, refusals: Sequence[Refusal], result: GradedDraft | None
    ) -> _Choice:
        first, graph = refusals[0], self._graph(plan)
        remedies = (
            remedy
            for remedy in (*changes_of(graph, first.nodes), *barriers(first.hidden_by))
            if remedy not in plan
        )
        return _Choice(plan, first, refusals[1:], remedies, result)

    def _refused(self, result: GradedDraft, last: _Choice | None = None) -> list[Refusal]:
        """By the parser's word if it names nodes, which spares a diagnosis."""
        graph = self._graph(result.draft.plan)
        before = self._graph(last.plan) if last else graph
        waiting = [
            each for each in (last.waiting if last else ()) if not _changed(each, before, graph)
        ]
        if new := self._newly_named(result, last):
            # A node inside a body says more than the node that holds it.
            inner = [node for node in new if node.name not in graph.index]
            # Last, since a type between two refused nodes can only change once both are replaced.
            return [*waiting, Refusal(_alike(graph, (inner or new)[0], new, self._graph(())))]
        return waiting or [Refusal.of(f, result.grade) for f in self._diagnose(result) if f.nodes]

    def _go_back(self, stack: list[_Choice]) -> None:
        stuck = stack.pop()
        if stuck.result is not None:
            self._give_up(stuck.result.draft, stuck.result.grade)
        after = self._graph(stuck.plan)
        while stack:
            before = self._graph(stack[-1].plan)
            treated = not set(stuck.refusal.nodes).isdisjoint(stack[-1].refusal.nodes)
            if treated or _changed(stuck.refusal, before, after):
                return
            stack.pop()
        self.stuck_at = self.stuck_at or stuck.refusal.nodes
        self.is_hopeless = self.is_hopeless or _picks_rows(stuck.refusal, after)

    def _graph(self, plan: Plan) -> Graph:
        problem = self._drafter.problem(plan)
        assert problem is not None
        return problem.graph


def _picks_rows(refusal: Refusal, graph: Graph) -> bool:
    named = (node for node in all_nodes(graph.nodes) if node.name in refusal.nodes)
    return any(map(picks_rows, named))


def _changed(refusal: Refusal, before: Graph, after: Graph) -> bool:
    old, new = (
        [node for node in all_nodes(graph.nodes) if node.name in refusal.nodes]
        for graph in (before, after)
    )
    return old != new


def _alike(
    graph: Graph, first: onnx.NodeProto, named: Sequence[onnx.NodeProto], original: Graph
) -> tuple[str, ...]:
    """A parser may stop at the first of many nodes that remedies made in the same way."""

    def form(node: onnx.NodeProto) -> object:
        tensors = [(graph.element_type(name), graph.is_derived(name)) for name in node.input]
        return node.op_type, node.domain, list(node.attribute), tensors

    old = {node.name: node for node in all_nodes(original.nodes)}
    made = [node for node in all_nodes(graph.nodes) if old.get(node.name) != node]
    alike = [node for node in made if node.op_type == first.op_type and form(node) == form(first)]
    same_operator = [node for node in named if node.op_type == first.op_type]
    return tuple(dict.fromkeys(node.name for node in (*same_operator, *alike)))
