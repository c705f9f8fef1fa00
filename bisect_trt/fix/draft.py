"""Applies remedies to a problem, and gives the very model that would be written."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import onnx

from bisect_trt.conversion.kept import Kept, Reason, in_float32, with_float32_sums
from bisect_trt.conversion.study import whole
from bisect_trt.core.experiment import BuildConfig
from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.problem import Problem
from bisect_trt.fix.barriers import BARRIERS
from bisect_trt.fix.bodies import inner_types, with_inner_names
from bisect_trt.fix.crosscheck import CrossCheck
from bisect_trt.fix.flags import constrained, with_plain_names
from bisect_trt.fix.general import GENERAL
from bisect_trt.fix.general.unused import prune
from bisect_trt.fix.remedy import Plan, Remedy
from bisect_trt.fix.rewrites import registry
from bisect_trt.graph import precision, weights
from bisect_trt.graph.annotations import drop_annotations, without_stated_sizes
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.site import Dimensions
from bisect_trt.graph.types import PRECISION_TYPES, dimensions, onnx_type_named
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.session.start import Session


@dataclass(frozen=True, eq=False)
class Draft:
    plan: Plan
    problem: Problem  # Still in the user's own types, so that it can be diagnosed in turn.
    graph: Graph  # With every Cast in place.
    config: BuildConfig  # To build `graph` with.
    kept: Kept = field(default_factory=Kept)


class Drafter:
    def __init__(
        self,
        problem: Problem,
        session: Session,
        facts: Mapping[str, Fact],
        protect: Callable[[Graph], Kept] = lambda graph: Kept(),
    ) -> None:
        """`protect` gives the nodes that stay in FP32 whatever the plan."""
        self._protect = protect
        self._engine = session.engine
        self._file = session.weight_file(problem.graph, "fixed.bin")
        self._convert = precision.weight_converter(problem.graph, self._file)
        self._ranks = {name: len(fact.shape) for name, fact in facts.items()}
        self._elements: dict[str, int] = {}
        self._narrowed: dict[Remedy, Remedy] = {}
        original = dataclasses.replace(problem, graph=with_inner_names(problem.graph))
        self._applied: dict[Plan, Problem | None] = {(): original}
        self._check = CrossCheck.of(original, session, facts)
        self.rejected: dict[Plan, str] = {}  # Those that differ from the original, and how.

    def learn(self, findings: Iterable[Finding]) -> None:
        """Takes types and ranks from findings, which alone know the tensors inside a body."""
        for node in (node for finding in findings for node in finding.nodes):
            for tensor in (*node.inputs, *node.outputs):
                self._elements[tensor.name] = onnx_type_named(tensor.dtype)
                if tensor.shape is not None:
                    self._ranks[tensor.name] = len(tensor.shape)

    def learn_ranks(self, ranks: Mapping[str, int]) -> None:
        """Inference loses track of the tensors that a remedy makes."""
        self._ranks.update(ranks)

    def problem(self, plan: Plan) -> Problem | None:
        """None if one of the remedies does not apply, or changes what the model computes."""
        if plan not in self._applied:
            before = self.problem(plan[:-1])
            self._applied[plan] = before and self._checked(before, plan)
        return self._applied[plan]

    def words(self, plan: Plan) -> list[str]:
        """A general remedy is offered all the nodes of a fault, and may have changed only some."""
        return [str(self._narrowed.get(remedy, remedy)) for remedy in plan]

    def draft(self, plan: Plan) -> Draft | None:
        problem = self.problem(plan)
        if problem is None:
            return None
        graph, config = problem.graph, problem.config
        kept = self._kept(problem, plan)
        problem = dataclasses.replace(problem, widened=problem.widened | kept.names)
        if problem.widened and "strongly_typed" in self._engine.lacks:
            graph, names = with_plain_names(graph, sorted(problem.widened))
            config = constrained(config, graph, names)  # Which holds a layer in FP32 throughout.
            return Draft(plan, problem, graph, config, Kept(kept.reasons))
        by_flag = self._engine.lowers_by_flag(config) and not problem.widened
        wanted = precision.node_types(
            graph, whole(graph, config, problem.widened), lower=not by_flag
        )
        if wanted or (config.precision and not by_flag):
            model = self._editor(graph).model
            summed = {
                name: PRECISION_TYPES.get(config.precision)
                or graph.element_type(graph.writes[graph.index[name]][0])
                for name in kept.summed
            }
            wanted |= dict.fromkeys((*summed, *kept.scaled), onnx.TensorProto.FLOAT)
            precision.retype(model, graph, wanted, self._convert, summed, kept.scaled)
            _forget_replaced(model.graph)
            graph = Graph(model, graph.weights_folder)
            config = config.converted(self._engine)
        return Draft(plan, problem, graph, config, kept)

    def _kept(self, problem: Problem, plan: Plan) -> Kept:
        kept = self._protect(problem.graph)
        for remedy in plan:
            if remedy.kind in ("float32", "sums"):
                change = in_float32 if remedy.kind == "float32" else with_float32_sums
                kept |= change(remedy.names, Reason.FAULT)
        return kept.among(problem.graph.index)

    def _checked(self, before: Problem, plan: Plan) -> Problem | None:
        after = self._apply(before, plan[-1])
        if after is None or plan[-1].kind not in ("rewrite", "general"):
            return after
        if not (objection := self._check.objection(after.graph)):
            return after
        # The remedy may have relied on a size that the file states, and that no longer holds.
        if freed := without_stated_sizes(before.graph):
            after = self._apply(dataclasses.replace(before, graph=freed), plan[-1])
            if after and not self._check.objection(after.graph):
                return after
        self.rejected[plan] = objection
        return None

    def _apply(self, problem: Problem, remedy: Remedy) -> Problem | None:
        if remedy.kind == "setting":
            config = problem.config.but(**dict(remedy.setting))
            return dataclasses.replace(problem, config=config)
        if remedy.kind == "sums":  # Only the conversion heeds it.
            return problem
        if remedy.kind == "profile":
            return dataclasses.replace(problem, profiles=remedy.profiles)
        if remedy.kind == "float32":
            return dataclasses.replace(problem, widened=problem.widened.union(remedy.names))

        graph, editor = problem.graph, self._editor(problem.graph)
        if remedy.kind == "save":  # The working copy has every other change already.
            drop_annotations(editor.model.graph, remedy.names, graph)
            return dataclasses.replace(problem, graph=editor.graph())
        done = _edit(graph, editor, remedy)
        if not done:
            return None
        if remedy.kind == "general" and (changed := [n for n in remedy.names if n in done]):
            self._narrowed[remedy] = dataclasses.replace(remedy, names=tuple(changed))
        if remedy.kind in ("rewrite", "general"):
            prune(editor.model.graph)
            self._move_out_new_weights(editor.model.graph, graph)
        widened = problem.widened.union(editor.float32_nodes if problem.config.precision else ())
        return dataclasses.replace(problem, graph=editor.graph(), widened=widened)

    def _move_out_new_weights(self, part: onnx.GraphProto, before: Graph) -> None:
        """Folding can make as many as the model had, and every experiment would copy them."""
        for node in part.node:
            old = before.nodes[before.index[node.name]] if node.name in before.index else None
            if self._file and node.op_type == "Constant" and node != old:
                if node.attribute[0].HasField("t") and not weights.is_external(node.attribute[0].t):
                    self._file.take(node.attribute[0].t, before.weights_folder)

    def _editor(self, graph: Graph) -> Editor:
        inner = functools.cache(lambda: inner_types(graph))

        def describe(name: str) -> tuple[int, Dimensions | None]:
            known = graph.types.get(name) or inner().get(name) or onnx.TypeProto()
            dims = dimensions(known)
            if name in self._ranks and (dims is None or len(dims) != self._ranks[name]):
                dims = ("?",) * self._ranks[name]
            return known.tensor_type.elem_type or self._elements.get(name, 0), dims

        return Editor(graph, describe)


def _edit(graph: Graph, editor: Editor, remedy: Remedy) -> list[str]:
    """Applies a remedy that changes nodes or outputs. Gives the names at which it applied."""
    if remedy.kind == "rewrite":
        return editor.replace(remedy.names, registry()[remedy.how].rewrite)
    if remedy.kind == "general":
        return list(GENERAL[remedy.how].apply(graph, editor, remedy.names))
    if remedy.kind == "barrier":
        return editor.insert_after(remedy.names, BARRIERS[remedy.how])
    if remedy.kind == "own input":
        return editor.insert_before(remedy.names, BARRIERS[remedy.how])
    inner = [name for name in remedy.names if name in graph.producer and name not in graph.outputs]
    typed = [name for name in inner if graph.element_type(name)]
    for name in typed:
        editor.model.graph.output.add(name=name, type=graph.types[name])
    return typed


def _forget_replaced(part: onnx.GraphProto) -> None:
    """Converting replaces tensors, and their annotations would be left over."""
    made = {name for node in part.node for name in node.output}
    for position in reversed(range(len(part.value_info))):
        if part.value_info[position].name not in made:
            del part.value_info[position]
