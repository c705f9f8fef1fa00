"""Holds the nodes that a remedy made to the nodes that they replace, on the reference alone.

1. The two graphs are compared, and each place where they differ is cut out of both.
2. The original runs up to the cuts, on the sample and at other sizes that its inputs allow. So a
   cut is fed shapes and indices that belong together, whatever the model's annotations say.
3. Both sides of a cut run on what reached it, and then with awkward values in one tensor at a time.

An input on which the original nodes fail shows nothing. On any other, the new ones must agree.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.core.experiment import Experiment, Profile
from bisect_trt.diagnose.problem import Problem
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.crosscheck.agreement import differs, nudged
from bisect_trt.fix.crosscheck.cuts import ChangedRegion, cuts_between
from bisect_trt.fix.crosscheck.sizes import other_shapes, show_shapes
from bisect_trt.fix.crosscheck.values import awkward, mixed_mask, switched
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.generate import stretch
from bisect_trt.numerics.evaluation import Evaluation, Fact, Question, Reference, Tensors
from bisect_trt.session.start import Session

# Other sizes are tried until the runs up to the cuts have made about this much: some seconds' work.
_BYTES_FOR_SIZES = 1 << 31
_FEWEST_SIZES, _MOST_SIZES = 3, 16
_ELEMENTS_FOR_VALUES = (
    1 << 18
)  # A larger cut takes its awkward values at a smaller size, if it can.
_NUDGES = 6  # They are run only after a difference was seen.


@dataclass(frozen=True, eq=False)
class Probe:
    words: str  # As in "at x:1x3x1x8".
    tensors: Tensors


class CrossCheck:
    """For one original model. A cut like one that was checked before costs nothing."""

    def __init__(
        self,
        original: Graph,
        sample: Tensors,
        bind: Callable[[Graph], Reference],
        profiles: Sequence[Profile] = (),
        facts: Mapping[str, Fact] | None = None,
        check_time: Callable[[], None] = lambda: None,
    ) -> None:
        """`facts` are of one run of the original, and tell cuts of different sizes apart."""
        self._original = original
        self._sample = sample
        self._bind = bind
        self._profiles = profiles
        self._facts = facts or {}
        self._check_time = check_time
        self._answers: dict[Hashable, str] = {}
        self._latest: tuple[set[str], list[Probe]] = (set(), [])

    @classmethod
    def of(cls, problem: Problem, session: Session, facts: Mapping[str, Fact]) -> CrossCheck:
        # An empty input, such as a first step's cache, would show nothing.
        sample = min(problem.samples, key=lambda s: sum(not v.size for v in s.feeds.values()))
        return cls(
            problem.graph,
            sample.feeds,
            lambda graph: session.reference(graph, session.engine.float32_bits),
            () if problem.covering else problem.profiles,  # One that we made up limits nobody.
            facts,
            session.engines.budget.check_time,
        )

    def objection(self, changed: Graph) -> str:
        """Where and how the changed graph differs. Empty if it does not."""
        cuts: dict[Hashable, ChangedRegion] = {}
        for cut in cuts_between(self._original, changed):
            cuts.setdefault(cut.form(self._facts), cut)  # The earliest is the quickest to reach.
        fresh = {form: cut for form, cut in cuts.items() if form not in self._answers}
        if fresh:
            probes = self._reaching({name for cut in fresh.values() for name in cut.inputs})
            reference = self._bind(changed)
            for form, cut in fresh.items():
                self._answers[form] = self._objection_to(cut, reference, probes)
        return next((self._answers[form] for form in cuts if self._answers[form]), "")

    @functools.cached_property
    def _reference(self) -> Reference:
        return self._bind(self._original)

    def _reaching(self, names: set[str]) -> list[Probe]:
        """These tensors on the sample and at other sizes. Remedies for one node share them."""
        if not self._latest[1] or not names <= self._latest[0]:
            self._latest = names, list(self._runs_up_to(tuple(sorted(names))))
        return self._latest[1]

    def _runs_up_to(self, names: tuple[str, ...]) -> Iterator[Probe]:
        nodes = frozenset(self._original.ancestors(names))
        above = _Part(self._reference, nodes, names, self._check_time)
        first = above.evaluate(self._sample)
        yield Probe("on the sample", first.tensors)
        cost = sum(fact.size for fact in first.facts.values())
        count = min(max(_BYTES_FOR_SIZES // max(cost, 1), _FEWEST_SIZES), _MOST_SIZES)
        used = {*names, *self._original.read_by(nodes)}
        for shapes in other_shapes(self._original, self._sample, self._profiles, used)[:count]:
            resized = {name: stretch(self._sample[name], shape) for name, shape in shapes.items()}
            found = above.evaluate({**self._sample, **resized})
            yield Probe(f"at {show_shapes(shapes)}", found.tensors)

    def _objection_to(
        self, cut: ChangedRegion, reference: Reference, reaching: Sequence[Probe]
    ) -> str:
        sized = [
            Probe(probe.words, {name: probe.tensors[name] for name in cut.inputs})
            for probe in reaching
            if probe.tensors.keys() >= set(cut.inputs)
        ]
        old = _Part(self._reference, cut.old_nodes, cut.outputs, self._check_time)
        new = _Part(reference, cut.new_nodes, cut.outputs, self._check_time)
        for probe in _probes(cut, sized):
            expected = old.run(probe.tensors)
            if expected is None or _shows_nothing(cut, expected):
                continue
            if (found := new.run(probe.tensors)) is None:
                return f"the nodes for {cut.name} fail {probe.words}"
            if _differ(cut, old, probe, expected, found):
                return f"the nodes for {cut.name} give other results {probe.words}"
        return ""


class _Part:
    """Some nodes of a graph, to run on inputs that may be invalid. The first must be the sample."""

    def __init__(
        self,
        reference: Reference,
        nodes: frozenset[int],
        outputs: tuple[str, ...],
        check_time: Callable[[], None],
    ) -> None:
        self._reference = reference
        self._whole = Experiment(nodes, outputs, {})
        self._check_time = check_time
        self._substitutes: Sequence[str] | None = None

    def evaluate(self, feeds: Tensors) -> Evaluation:
        """A node that had a kernel for the sample is not given to ONNX's evaluator later."""
        experiment = dataclasses.replace(self._whole, feeds=feeds)
        try:
            found = self._reference(experiment, Question(substitutes=self._substitutes))
        except InconclusiveError:
            self._check_time()
            if self._substitutes is None:
                raise
            return Evaluation()  # An input of our making has crashed a kernel.
        if self._substitutes is None:
            self._substitutes = found.substituted
        return found

    def run(self, feeds: Tensors) -> Tensors | None:
        """None if the nodes fail."""
        found = self.evaluate(feeds)
        return found.tensors if found.tensors and not found.gaps else None


def _probes(cut: ChangedRegion, sized: Sequence[Probe]) -> Iterator[Probe]:
    for probe in sized:
        yield probe
        # A switch may be all that keeps a branch from the sizes that it cannot take.
        for name in cut.varying:
            if (other := switched(probe.tensors[name])) is not None:
                yield Probe(f"{probe.words}, with {name} switched", {**probe.tensors, name: other})
    if not sized:
        return
    base = _base_for_values(sized)
    if masks := cut.masks:
        mixed = {name: mixed_mask(base.tensors[name]) for name in masks}
        yield Probe("with a mask that picks half of the rows", {**base.tensors, **mixed})
    for name in cut.varying:
        for words, value in awkward(base.tensors[name], cut.original.element_type(name)):
            yield Probe(f"with {words} in {name}", {**base.tensors, name: value})


def _base_for_values(sized: Sequence[Probe]) -> Probe:
    def elements(probe: Probe) -> int:
        return sum(value.size for value in probe.tensors.values())

    cheap = [probe for probe in sized if elements(probe) <= _ELEMENTS_FOR_VALUES]
    return max(cheap, key=elements) if cheap else min(sized, key=elements)


def _shows_nothing(cut: ChangedRegion, results: Tensors) -> bool:
    """Empty results, or levels whose scale was worked out from an infinity."""
    scales = (value for value in results.values() if value.dtype.kind == "f" and value.size == 1)
    if cut.quantises and not all(np.isfinite(scale) for scale in scales):
        return True
    return not any(value.size for value in results.values())


def _differ(
    cut: ChangedRegion, old: _Part, probe: Probe, expected: Tensors, found: Tensors
) -> bool:
    """By more than the old nodes do from themselves, when their inputs' last bits change."""

    def any_output(nearby: Sequence[Tensors]) -> bool:
        return any(
            name not in found
            or differs(
                value, found[name], [run[name] for run in nearby], cut.bits, quantised=cut.quantises
            )
            for name, value in expected.items()
        )

    if not any_output(()):
        return False
    runs = []
    for seed in range(_NUDGES):
        moved: dict[str, np.ndarray] = {n: nudged(probe.tensors[n], seed) for n in cut.varying}
        runs.append(old.run({**probe.tensors, **moved}))
    return any_output([run for run in runs if run is not None])
