"""Nodes that compute wrong values: further experiments say of which kind, and what cures them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bisect_trt.core.experiment import Layer
from bisect_trt.core.findings import Kind
from bisect_trt.diagnose.classify import number_formats
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.builds import compare_builds, is_right
from bisect_trt.diagnose.locate.hiding import hiders_of_a_cut, hiding_marks
from bisect_trt.diagnose.locate.triggers import triggers_of, victim_of
from bisect_trt.diagnose.prove import Proof, Standing, right_inputs
from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.diagnose.reproduce import undefined
from bisect_trt.diagnose.reproduce.undefined import Open
from bisect_trt.graph.index import spread
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.symptom import Match
from bisect_trt.thresholds import CLEAR_EXCESS, REBUILDS_OF_A_CUT
from bisect_trt.trial import Observation, Trial, flaky

_PATH_STEPS = 6
_NEAR = 3  # Nodes between a fault and an output that could change how it is fused.


@dataclass(frozen=True, eq=False, kw_only=True)
class WrongValues(Fault):
    """Nodes that give wrong values, with the cut that shows it and the proof that it matters."""

    about: Circumstances
    isolated: Cut | None  # None if the fault does not survive being cut out.
    proof: Proof
    target: str  # The first wrong tensor.
    hiding_sets: Sequence[Sequence[str]] = ()  # Marks that lost the symptom on the way.
    has_similar_places: bool = False  # They are wrong too, so no single mark cures the model.
    through_mark: bool = False  # Another fault covers it, so only a mark of ours showed it.
    path: Mapping[str, Comparison] = field(default_factory=dict)
    victim: str = ""  # The output that the triggers spoil.
    right_layers: tuple[Layer, ...] | None = None  # Of an engine that lacks the fault, if sought.
    places: tuple[Place, ...] = ()  # All of them, if it has several, in the trial `whole`.
    whole: Trial | None = None
    left_open: Open | None = None  # ONNX does not define its result on the user's input.

    @classmethod
    def of(
        cls, observed: Observation, proof: Proof, cut: Cut | None, target: str, about: Circumstances
    ) -> WrongValues:
        fault = cls(proof.trial, about=about, isolated=cut, proof=proof, target=target)
        return replace(
            fault, nodes=proof.nodes, observation=observed, cut=cut.trial if cut else None
        )

    @property
    def near_noise(self) -> bool:
        found = self.isolated.observation.comparisons.values() if self.isolated else ()
        return max((each.excess for each in found), default=math.inf) < CLEAR_EXCESS


def classify(fault: WrongValues) -> Iterator[WrongValues]:
    """Yields the fault at once, and again as each further experiment ends."""
    trial, cut, proof, about = fault.trial, fault.isolated, fault.proof, fault.about
    by_run = about.rate or (cut.rate if cut else None)
    trial = trial.repeating(trial.repeats.after(by_run))
    if left_open := _left_open(fault):
        yield replace(fault, kind="model", left_open=left_open)
        return
    kind: Kind = "nondeterministic" if by_run else _kind_if_steady(fault)
    # "Proven" needs a clear error in a minimal cut, and a proof that ties it to the outputs.
    doubted = not (cut and cut.minimal) or fault.near_noise or fault.through_mark
    proven = proof.standing is Standing.CAUSE and not doubted
    fault = replace(fault, trial=trial, kind=kind, proven=proven, rate=by_run, shapes=about.shapes)
    fault = replace(fault, path=_path(fault))
    # Until a 16-bit type's limits are ruled out, it is not proven that the engine is to blame.
    yield replace(fault, proven=proven and not trial.expected.low_precision)

    trial.listener.step("explain")
    if cut and (cause := number_formats.cause_of(cut, cured_by_float32=proof.widened)):
        fault = replace(fault, kind=kind if by_run else "precision", cause=cause)
    yield fault
    if cut and not by_run and not trial.engine.repeatable_builds:
        rebuilds = trial.context.options.rebuilds or REBUILDS_OF_A_CUT
        if rate := flaky.repeat_builds(cut.trial, cut.observation, rebuilds).rate:
            if builds := compare_builds(cut.trial, cut.observation, rate):
                fault = replace(fault, kind="tactic", rate=builds.rate, cut=builds.trial)
                yield replace(fault, tactics=builds.suspects)
                return  # Another output or a mark would only have its layer timed anew.
            trial = trial.repeating(trial.repeats.after(rate))
            fault = replace(fault, trial=trial, cut=cut.trial.repeating(trial.repeats))
            fault = replace(fault, kind="nondeterministic", rate=rate)
            yield fault
    if proof.standing is Standing.CAUSE:
        cured = fault.proof.symptom.wrong.keys() - proof.remaining.wrong.keys()
        victim = victim_of(trial, {*proof.affected, *cured})
        fault = replace(fault, victim=victim, triggers=_triggers(fault, victim))
        yield fault
        if fault.kind != "precision" and not fault.has_similar_places:
            fault = replace(fault, hiders=_hiders(fault))
            yield fault
        fault = replace(fault, right_layers=_right_layers(fault))
        yield fault
    if inner := about.look_inside(fault):
        yield replace(fault, inner=inner)


def _kind_if_steady(fault: WrongValues) -> Kind:
    if fault.about.shapes:
        return "shape"
    return "operator" if fault.isolated and len(fault.nodes) == 1 else "fusion"


def _left_open(fault: WrongValues) -> Open | None:
    """Why ONNX does not define the nodes' result, if it does not. An empty result is defined."""
    reasons = undefined.left_open(fault.trial, fault.nodes).values()
    return next((why for why in reasons if why is not Open.NO_SIZE), None)


def _path(fault: WrongValues) -> dict[str, Comparison]:
    """The error on its way to an output: as marks saw it, or else as the reference carries it."""
    trial, marked, values = fault.trial, fault.marked, fault.proof.wrong_values
    if not fault.proof.affected:
        return {}
    output = victim_of(trial, fault.proof.affected)
    names = _steps_to(trial, list(values), output)
    last = fault.proof.symptom.wrong[output].comparison
    carried = trial.replay(values, [name for name in names if name not in marked]).tensors
    # Their own envelopes would cost more than the whole proof, so their noise is left unknown.
    errors = {
        name: replace(
            trial.expected.between(name, right, carried[name], last.noise), noise=math.nan
        )
        for name, right in trial.expected.values(n for n in names if n in carried).items()
    }
    errors = {**errors, **marked, output: last}
    return {name: errors[name] for name in names if name in errors}


def _steps_to(trial: Trial, start: list[str], output: str) -> list[str]:
    """A few tensors, evenly spaced, on one path from `start` to the output."""
    graph = trial.graph
    sources = {graph.producer[name] for name in start}
    below, path = graph.descendants(sources), [output]
    while (index := graph.producer.get(path[-1])) in below and index not in sources:
        earlier = [n for n in graph.reads[index] if graph.producer.get(n) in below]
        path.append(max(earlier, key=lambda n: (graph.can_mark(n), graph.producer[n])))
    path = [name for name in reversed(path) if graph.can_mark(name) or name == output]
    places = (math.ceil((len(path) - 1) * k / (_PATH_STEPS - 1)) for k in range(_PATH_STEPS))
    return list(dict.fromkeys(path[place] for place in places))


def _triggers(fault: WrongValues, victim: str) -> tuple[str, ...]:
    """The model's other outputs without which the fault is gone.

    To find them takes a build of the whole model. That is skipped for a single node that is wrong
    alone and lies far from every other output.
    """
    trial, graph = fault.trial, fault.trial.graph
    if fault.isolated and len(fault.nodes) == 1:
        data = trial.nodes - graph.derived
        near = spread(fault.nodes, lambda i: data.intersection(graph.neighbours(i)), _NEAR)
        others = set(trial.outputs) - {victim}
        touched = (*graph.read_by(near), *graph.written_by(near))
        if others.isdisjoint(touched) and near <= graph.ancestors([victim], trial.given):
            return ()
    return tuple(triggers_of(trial, victim, fault.proof.remaining, fault.about.good.extra_outputs))


def _hiders(fault: WrongValues) -> tuple[str, ...]:
    """The tensors that make the fault disappear when they are marked as outputs."""
    trial, remaining = fault.trial, fault.proof.remaining

    def cures(marks: list[str]) -> bool:
        match = trial.observe(marks).match(remaining)
        return match is Match.GONE or (match is Match.SAME and bool(remaining))

    if trial.repeats.comes_and_goes and fault.isolated:
        if remaining:
            return ()  # Beside another race, no cure can be seen.
        cure = (name for name in hiders_of_a_cut(fault.isolated.trial) if cures([name]))
        return tuple(itertools.islice(cure, 1))
    known = [*fault.hiding_sets, fault.about.good.taps]
    return tuple(_hiding_this_fault(fault, hiding_marks(trial, fault.nodes, cures, known)))


def _hiding_this_fault(fault: WrongValues, marks: list[str]) -> list[str]:
    """Of marks that do what the splice does, those that hide this fault.

    The splice also cuts off any fault above, so some marks may be there to hide that one.
    """
    trial, proof = fault.trial, fault.proof
    inside = set(trial.graph.written_by(fault.nodes)).issuperset(marks)
    if not marks or (not proof.remaining and (inside or len(marks) == 1)):
        return marks
    if inside and fault.observation and fault.observation.match(proof.remaining) is not Match.SAME:
        return marks

    alone = fault.cut if proof.remaining else right_inputs(trial, fault.nodes)
    if alone:
        near = [name for name in marks if trial.graph.producer[name] in alone.nodes]
        if near and alone.observe().symptom and is_right(alone.observe(near)):
            return minimal_subset(near, lambda some: is_right(alone.observe(some)))
    return [] if proof.remaining or proof.more_upstream else marks


def _right_layers(fault: WrongValues) -> tuple[Layer, ...]:
    """The layers of an engine that lacks the fault. Any such engine has been built already."""
    if fault.about.good.layers or not (fault.triggers or fault.hiders):
        return fault.about.good.layers
    if fault.triggers:
        return fault.trial.attempt(outputs=(fault.victim,)).layers
    return fault.trial.attempt(fault.hiders).layers
