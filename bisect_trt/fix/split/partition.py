"""Deals a model's nodes out to stages that run in turn, on the engine and on ONNX Runtime.

Each node goes to the first stage of its side that has all that it reads. ONNX Runtime gets the
nodes that must stay, and a little more where that spares an engine or makes one safer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from bisect_trt.core.experiment import Experiment
from bisect_trt.fix.sizing import sized_by_data
from bisect_trt.fix.split.arithmetic import arithmetic
from bisect_trt.graph.extract import extract
from bisect_trt.graph.index import Graph, bodies, clusters, spread
from bisect_trt.graph.types import fixed_shape, is_standard
from bisect_trt.numerics import noise
from bisect_trt.numerics.evaluation import Evaluation

# Shares of the model's arithmetic.
_NOT_WORTH_AN_ENGINE = 0.02  # Two more copies to and from the GPU would cost more than it saves.
_MOST_GIVEN_AWAY = 0.05  # In all, of what the engine could have taken.


@dataclass(frozen=True)
class StageNodes:
    on_engine: bool
    nodes: frozenset[int]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    share: float  # Of the model's arithmetic.


class Partition:
    """The stages of one model that keep the `avoided` nodes from the engine."""

    def __init__(self, graph: Graph, avoided: Collection[int], survey: Evaluation) -> None:
        """`survey` is one run of the whole model."""
        self.graph, self._facts = graph, survey.facts
        self._sized = sized_by_data(graph, survey.facts)
        self.staying = {*avoided, *self._sized}
        self._behind = graph.descendants(self.staying)
        self._known = self._known_sizes()
        self._live = graph.ancestors(graph.outputs, stop=self._known)
        self._shared = graph.derived - self.staying  # Each stage computes these for itself.
        self._lists = list(self._joined_by_lists())
        self._engine_only = {graph.index[name] for name in survey.substituted}
        counts = arithmetic(graph, survey.facts)
        total = sum(counts[index] for index in self._live) or 1
        self._shares = [count / total for count in counts]
        self._outside = self.with_lists(self.staying)
        self._hand_over_light_work()
        self.stages = self._stages()

    @property
    def is_possible(self) -> bool:
        """Whether ONNX Runtime runs all that it gets, and something is left for the engine."""
        has_engine = any(stage.on_engine for stage in self.stages)
        return has_engine and not self.unrunnable

    @property
    def unrunnable(self) -> list[str]:
        """The nodes that ONNX Runtime would get, and cannot run."""
        nodes = self._engine_only & self._outside & self._live
        return [self.graph.nodes[index].name for index in sorted(nodes)]

    def model_of(self, stage: StageNodes, inputs: Mapping[str, onnx.ValueInfoProto]) -> Graph:
        graph = self.graph
        model = extract(graph, Experiment(stage.nodes, stage.outputs, {}, self._known)).model
        model.metadata_props.extend(graph.model.metadata_props)
        model.ClearField("functions")
        model.functions.extend(graph.model.functions)
        model.graph.input.extend(inputs[name] for name in stage.inputs)
        for value in model.graph.output:
            if value.name in graph.declared_outputs:
                value.CopyFrom(graph.declared_outputs[value.name])
        return Graph(model, graph.weights_folder)

    def _known_sizes(self) -> dict[str, np.ndarray]:
        """Shapes that never change, so that no tensor crosses only to be measured."""
        graph, known = self.graph, {}
        if any(fixed_shape(value.type) is None for value in graph.inputs.values()):
            return {}
        switches = (index for index, node in enumerate(graph.nodes) if any(bodies(node)))
        told = (r for name in graph.inputs if self._is_few(name) for r in graph.consumers[name])
        varying = self._behind | graph.descendants([*switches, *told])
        for index, node in enumerate(graph.nodes):
            if node.op_type in ("Shape", "Size") and index not in varying:
                name = node.output[0]
                if self._is_few(name):
                    fact = self._facts[name]
                    known[name] = np.array(fact.values, np.int64).reshape(fact.shape)
        return known

    def _is_few(self, name: str) -> bool:
        return name in self._facts and self._facts[name].values is not None

    def _joined_by_lists(self) -> Iterator[set[int]]:
        """Only tensors can cross, so all that touches a list shares a stage."""
        graph, links = self.graph, defaultdict[int, set[int]](set)
        for name in graph.written_by(self._live):
            if name not in self._facts and graph.consumers[name]:
                members = self._live.intersection((graph.producer[name], *graph.consumers[name]))
                for member in members:
                    links[member] |= members
        for group in clusters(list(links), links.__getitem__):
            between = graph.descendants(group) & graph.ancestors(graph.written_by(group))
            self._shared -= between
            yield between & self._live

    def with_lists(self, nodes: Collection[int]) -> set[int]:
        return spread(nodes, lambda i: (n for group in self._lists if i in group for n in group))

    def _levels(self) -> dict[int, set[int]]:
        """The nodes of each stage, less the shared ones. Odd stages are the engine's."""
        graph, level = self.graph, dict.fromkeys(self._live, 0)
        while True:
            for index in sorted(self._live):
                sources = (graph.producer.get(name, -1) for name in graph.reads[index])
                level[index] = max(level.get(source, 0) for source in (index, *sources))
                if index not in self._shared and level[index] % 2 == (index in self._outside):
                    level[index] += 1
            apart = [group for group in self._lists if len({level[i] for i in group}) > 1]
            if not apart:
                break
            for group in apart:
                level.update(dict.fromkeys(group, max(level[index] for index in group)))
        found = defaultdict(set)
        for index in self._live - self._shared:
            found[level[index]].add(index)
        return dict(sorted(found.items()))

    def _engines(self) -> list[set[int]]:
        return [nodes for level, nodes in self._levels().items() if level % 2]

    def _share(self, nodes: Collection[int]) -> float:
        return sum(self._shares[index] for index in nodes)

    def _hand_over_light_work(self) -> None:
        spare = _MOST_GIVEN_AWAY

        def hand_over(nodes: set[int]) -> None:
            nonlocal spare
            if self._share(nodes) <= spare and self._engine_only.isdisjoint(nodes):
                spare -= self._share(nodes)
                self._outside |= nodes

        for nodes in self._engines():
            for edge in self._edges(nodes):
                hand_over(edge)
        for nodes in sorted(self._engines(), key=self._share)[:-1]:
            if self._share(nodes) < _NOT_WORTH_AN_ENGINE and not self._waits_for_rows(nodes):
                hand_over(nodes)

    def _waits_for_rows(self, nodes: set[int]) -> bool:
        """Whether these nodes have real work, for which the sample gave them nothing."""
        results = self.graph.written_by(filter(self._is_heavy, nodes))
        return any(0 in self._facts[name].shape for name in results if name in self._facts)

    def _edges(self, nodes: set[int]) -> Iterator[set[int]]:
        """The steps before an engine's real work, and the decisions after it.

        Without the first, fewer of its inputs have a size that depends on the data. Without the
        second it ends in floats, which no near tie keeps from being checked.
        """
        graph = self.graph
        if not (heavy := {index for index in nodes if self._is_heavy(index)}):
            return
        needed = graph.ancestors(graph.written_by(heavy))
        yield nodes & needed & graph.descendants(self._sized) - graph.descendants(heavy)
        handed_on = graph.ancestors(graph.read_by(self.staying))
        deciding = (index for index in nodes & handed_on - needed if self._decides(index))
        yield nodes & graph.descendants(deciding) - self._outside

    def _is_heavy(self, index: int) -> bool:
        """Whether a node does much arithmetic, or cannot be parted from its neighbours."""
        node = self.graph.nodes[index]
        if node.op_type in noise.PRODUCTS or node.op_type in noise.HOLD_PRODUCTS:
            return True
        tied = index in self.graph.quantizers or any(index in group for group in self._lists)
        return tied or node.op_type in ("Loop", "Scan") or not is_standard(node)

    def _decides(self, index: int) -> bool:
        node = self.graph.nodes[index]
        if node.op_type == "Cast":
            return "float" not in self._facts[node.output[0]].dtype
        return noise.may_decide(node)

    def _stages(self) -> list[StageNodes]:
        graph, levels = self.graph, self._levels()
        made = set(graph.written_by(self._live - self._shared))
        left = [name for name in graph.outputs if name not in made and name not in graph.inputs]
        last = max(levels, default=0)
        if left:  # Outputs that are constants or sizes.
            last = last + last % 2
            levels.setdefault(last, set())
        stages: list[StageNodes] = []
        wanted = set(graph.outputs)
        for level, own in reversed(levels.items()):
            extra = left if level == last else []
            outputs = (*(name for name in graph.written_by(own) if name in wanted), *extra)
            nodes = frozenset(spread(own | self._sources(extra), self._shared_sources))
            held = {*graph.written_by(nodes), *graph.initializers, *self._known}
            inputs = tuple(name for name in graph.read_by(nodes) if name not in held)
            wanted.update(inputs)
            stages.insert(0, StageNodes(bool(level % 2), nodes, inputs, outputs, self._share(own)))
        return stages

    def _sources(self, names: Collection[str]) -> set[int]:
        unknown = (name for name in names if name not in self._known)
        return self._shared.intersection(map(self.graph.producer.get, unknown))

    def _shared_sources(self, index: int) -> set[int]:
        return self._sources(self.graph.reads[index])
