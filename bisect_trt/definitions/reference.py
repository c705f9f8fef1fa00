"""Lets the reference compute a plugin, by asking it about the definition's nodes instead."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx

from bisect_trt.core.experiment import Experiment
from bisect_trt.definitions import in_standard_onnx
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.types import is_standard
from bisect_trt.numerics.evaluation import Evaluation, Gap, Question, Reference, Run, WholeReference

Bind = Callable[[Graph, int], Reference]


def with_definitions(bind: Bind) -> Bind:
    def bound(graph: Graph, float32_bits: int) -> Reference:
        standard = in_standard_onnx(graph)
        reference = bind(standard, float32_bits)
        if standard is graph:
            return reference
        # The types of a plugin's results, and of all behind it, were only a guess.
        graph.types.update((n, standard.types[n]) for n in graph.producer if n in standard.types)
        return _Translated(graph, standard, reference)

    return bound


def whole_with_definitions(whole: WholeReference) -> WholeReference:
    def bound(model: onnx.ModelProto, folder: Path) -> Run:
        if not all(map(is_standard, all_nodes(model.graph.node))):
            model = in_standard_onnx(Graph(model, folder)).model
        return whole(model, folder)

    return bound


class _Translated:
    """Takes and gives the nodes and tensors of `graph`, and computes those of `standard`."""

    def __init__(self, graph: Graph, standard: Graph, reference: Reference) -> None:
        self._graph, self._standard, self._reference = graph, standard, reference
        self._members = [
            standard.ancestors(writes, stop=set(reads))
            for reads, writes in zip(graph.reads, graph.writes, strict=True)
        ]
        self._owner = {
            standard.nodes[member].name: node.name
            for node, members in zip(graph.nodes, self._members, strict=True)
            for member in members
        }
        self._defined = {
            index
            for index, node in enumerate(graph.nodes)
            if {standard.nodes[m].op_type for m in self._members[index]} != {node.op_type}
        }

    def __call__(self, experiment: Experiment, question: Question) -> Evaluation:
        # No conversion reaches into a plugin, so nothing in it runs out of range.
        widened = experiment.widened | self._defined if question.narrow else experiment.widened
        experiment = dataclasses.replace(
            experiment, nodes=self._inner(experiment.nodes), widened=self._inner(widened)
        )
        if (allowed := question.substitutes) is not None:
            names = [inner for inner, outer in self._owner.items() if outer in allowed]
            question = dataclasses.replace(question, substitutes=names)
        found = self._reference(experiment, question)
        private = self._standard.producer.keys() - self._graph.producer.keys()
        return dataclasses.replace(
            found,
            facts={name: fact for name, fact in found.facts.items() if name not in private},
            gaps={self._owner[name]: self._gap(name, gap) for name, gap in found.gaps.items()},
            substituted=tuple(dict.fromkeys(self._owner[name] for name in found.substituted)),
        )

    def _inner(self, nodes: Iterable[int]) -> frozenset[int]:
        return frozenset(member for index in nodes for member in self._members[index])

    def _gap(self, inner: str, gap: Gap) -> Gap:
        """A definition that fails does not show the model to be invalid."""
        if self._graph.index[self._owner[inner]] in self._defined:
            return Gap(f"its definition fails: {gap.reason}", invalid=False)
        return gap
