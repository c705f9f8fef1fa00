"""From a lead to the smallest cut that is wrong on right inputs.

A cut is itself a mark, and a fault may need neighbours, readers or a far output. So when the lead's
own nodes pass, the cut grows in every direction until it fails, and only then shrinks.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from bisect_trt.core.experiment import Layer
from bisect_trt.core.findings import Rate
from bisect_trt.diagnose.locate.lead import Lead
from bisect_trt.diagnose.locate.races import races
from bisect_trt.diagnose.locate.triggers import heads_of
from bisect_trt.diagnose.reduce.shrink import Selection, shrink, without_readers
from bisect_trt.graph.index import spread
from bisect_trt.graph.types import PRECISION_TYPES, numpy_type
from bisect_trt.numerics.rounding import largest_finite
from bisect_trt.trial import Observation, Trial, flaky

_RADII = (2, 4, 8, 16)
_LARGEST_CUT = 160
_SMALL_MODEL = 24


@dataclass(frozen=True, eq=False)
class Cut:
    """Some nodes that are wrong alone, on right inputs."""

    part: Selection
    trial: Trial
    observation: Observation
    each_right_alone: bool | None = None
    minimal: bool = True  # False if some smaller cut gave no answer, so a node may be a bystander.

    @property
    def values(self) -> dict[str, np.ndarray]:
        return {name: self.observation.tensors[name] for name in self.observation.comparisons}

    @property
    def target(self) -> str:
        return min(self.observation.symptom.wrong, key=self.trial.graph.producer.__getitem__)

    @functools.cached_property
    def runs_differ(self) -> bool:
        return self.trial.repeats.runs_differ and races(self.trial)

    @functools.cached_property
    def rate(self) -> Rate | None:
        """How often the cut is wrong, if some runs are right. A steady fault has no rate."""
        repeats = self.trial.repeats
        if not repeats.runs_differ or repeats.builds > 1:
            return None
        seconds = self.trial.engine.repeat_seconds if repeats.comes_and_goes else 0.0
        rate = flaky.repeat_runs(self.trial, self.observation, seconds).rate
        return rate if rate and rate.wrong < rate.trials else None


def isolate(
    trial: Trial,
    lead: Lead,
    layers: Sequence[Layer],
    triggers: Sequence[str],
    innocent: Collection[int],
) -> Cut | None:
    cutter, graph = _Cutter(trial), trial.graph
    for part in _attempts(trial, lead, layers, triggers, innocent):
        cutter.trial.expected.values([*graph.read_by(part.nodes), *graph.written_by(part.nodes)])
        wrong = cutter.fails(part)
        if wrong is not None and (cut := cutter.smallest(part, wrong)):
            return cut
    return None


class _Cutter:
    """Builds parts of one trial by themselves, and remembers those that are wrong."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._cuts: dict[Selection, Cut] = {}
        self._unanswered: list[frozenset[int]] = []  # Parts that were neither right nor wrong.
        self._low_ends = False

    def fails(self, part: Selection) -> Collection[str] | None:
        """The tensors that are wrong, if any are."""
        cut = self.trial.cut(part.nodes, part.keep, untied=part.untied)
        if cut is None or _fed_out_of_range(self.trial, cut):
            return None
        if self._low_ends:
            cut = _with_low_ends(self.trial, cut)
        observation = cut.observe()
        if not observation.symptom:
            all_right = all(each.right for each in observation.comparisons.values())
            if observation.outcome.failed or not all_right:
                self._unanswered.append(part.nodes)
            return None
        # Later cuts run as often as this one needs, so that no lucky run clears a smaller one.
        self.trial = self.trial.repeating(flaky.repeats_needed(cut, observation))
        self._cuts[part] = Cut(part, cut.repeating(self.trial.repeats), observation)
        return list(observation.symptom.wrong)

    def smallest(self, part: Selection, wrong: Collection[str]) -> Cut | None:
        """Shrinks a part that fails. None if what is left does not fail when it is built."""
        graph, cuts = self.trial.graph, self._cuts
        self.trial.listener.step("shrink")
        part = shrink(graph, part, self.fails, wrong, self._prefetch)
        part = without_readers(graph, part, self.fails, lambda failing: cuts[failing].trial.nodes)
        if part not in cuts and self.fails(part) is None:
            return None
        if len(part.nodes) > 1 and _builder_picks_types(self.trial):
            part = self._shrink_with_low_ends(part)
        if len(part.nodes) == 1:
            return cuts[part]
        wrong_alone = self._nodes_wrong_alone(part)
        for index in wrong_alone or ():
            single = Selection(frozenset({index}))
            if self.fails(single) is not None:
                return cuts[single]
        minimal = not any(
            len(part.nodes - nodes) == 1 and nodes < part.nodes for nodes in self._unanswered
        )
        each_right_alone = minimal and wrong_alone == []
        return Cut(part, cuts[part].trial, cuts[part].observation, each_right_alone, minimal)

    def _shrink_with_low_ends(self, part: Selection) -> Selection:
        self._low_ends = True
        wrong = self.fails(part)
        if wrong is None:
            self._low_ends = False
            return part
        return shrink(self.trial.graph, part, self.fails, wrong)

    def _nodes_wrong_alone(self, part: Selection) -> list[int] | None:
        """None if that cannot be told."""
        if part.untied:
            return None
        if len(part.nodes) <= 2:  # Shrinking has tried each by itself.
            return []
        return _wrong_alone(self.trial, part)

    def _prefetch(self, parts: Iterable[Selection]) -> None:
        likely = (self.trial.cut(part.nodes, part.keep, untied=part.untied) for part in parts)
        self.trial.prefetch(cut.asked() for cut in likely if cut)


def _builder_picks_types(trial: Trial) -> bool:
    config = trial.experiment.config
    return bool(config.precision) and trial.engine.lowers_by_flag(config)


def _with_low_ends(trial: Trial, cut: Trial) -> Trial:
    """A weakly typed network's ends are FP32, which can keep a layer between them in FP32 too.

    A neighbour then seems to be needed, when it only lets that layer run as it does in the model.
    """
    graph, config = trial.graph, cut.experiment.config
    largest = largest_finite(numpy_type(PRECISION_TYPES[config.precision]))
    types = {
        name: config.precision
        for name in (*cut.experiment.feeds, *cut.outputs)
        if graph.element_type(name) == TensorProto.FLOAT and trial.expected.peak(name) <= largest
    }
    types.update(config.interface_types)
    return cut.but(config=config.but(interface_types=tuple(types.items())))


def _fed_out_of_range(trial: Trial, cut: Trial) -> bool:
    """A value that has overflowed already is no right input, and its reader is not to blame."""
    if not trial.expected.low_precision:
        return False
    fed = set(cut.experiment.feeds) - trial.given
    return any(
        trial.expected.peak(name) > largest_finite(dtype)
        for index, dtype in cut.expected.formats.items()
        for name in fed.intersection(trial.graph.reads[index])
        if trial.graph.producer.get(name) in trial.expected.formats
    )


def _wrong_alone(trial: Trial, part: Selection) -> list[int] | None:
    """One build in which every node has inputs and outputs of its own. None if it does not run."""
    apart = trial.cut(part.nodes, apart=trial.graph.written_by(part.nodes))
    if apart is None:
        return None
    observation = apart.observe()
    if observation.outcome.failed:
        return None
    return sorted({trial.graph.producer[name] for name in observation.symptom.wrong})


def _attempts(
    trial: Trial,
    lead: Lead,
    layers: Sequence[Layer],
    triggers: Sequence[str],
    innocent: Collection[int],
) -> Iterator[Selection]:
    graph = trial.graph
    usable = trial.nodes - graph.literals - set(innocent)
    seed = lead.nodes & usable
    names = {graph.nodes[index].name for index in seed}
    fused = {
        graph.index[name]
        for layer in layers
        if len(layer.nodes) <= _LARGEST_CUT // 4 and not names.isdisjoint(layer.nodes)
        for name in layer.nodes
        if name in graph.index
    }
    triggering = {graph.producer[name] for name in triggers if name in graph.producer}
    heads = heads_of(trial, triggers)
    triggering |= heads if len(heads) <= _LARGEST_CUT // 8 else set()

    data = usable - graph.derived

    def step(index: int) -> frozenset[int]:
        return data.intersection(graph.neighbours(index))

    def near(radius: int) -> set[int]:
        far = spread(triggering, step, radius // 2)
        return spread((seed | fused) - graph.derived, step, radius) | far

    def with_sizes(nodes: Collection[int]) -> set[int]:
        """Baking sizes and folded weights in would also bake a fault in their arithmetic away."""
        derived = [name for name in graph.read_by(nodes) if graph.is_derived(name)]
        return set(nodes) | graph.ancestors(derived, trial.given, by_value=True)

    layer = (seed | fused | triggering) - graph.derived
    sets: list[Collection[int]] = [seed - graph.derived, layer, with_sizes(layer | seed)]
    if lead.growth and not triggers:
        # A fusion most often begins just above a tensor that was seen right.
        last = [max(seed)] if seed else []
        sets.append(layer | spread(last, lambda i: {n for n in step(i) if n < i}, 3))
    sets += map(near, _RADII[: lead.growth])
    if lead.final and seed:  # A long fusion above it, where a cut that grows all ways is too large.
        sets.append(spread([max(seed)], lambda i: {n for n in step(i) if n < i}, _RADII[-1]))
    tried: set[Selection] = set()
    for position, nodes in enumerate(sets):
        chosen = frozenset(nodes) & usable
        # A cut that is most of the model isolates nothing.
        largest = min(_LARGEST_CUT, max(len(usable) * 2 // 3, _SMALL_MODEL))
        if not chosen or (position > 2 and len(chosen) > largest):
            continue
        read = set(graph.read_by(chosen))
        kept = [n for n in (*trial.outputs, lead.target) if n and graph.producer.get(n) in chosen]
        part = Selection(chosen, tuple(dict.fromkeys(name for name in kept if name in read)))
        if part not in tried:
            tried.add(part)
            yield part
