"""Nodes that the engine cannot parse, build, start or run, and the outputs that bear on that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.hiding import hiding_marks
from bisect_trt.diagnose.locate.triggers import triggering_outputs, victim_of
from bisect_trt.diagnose.reduce import alike
from bisect_trt.diagnose.reduce.failures import Failure
from bisect_trt.graph.sized import picks_rows
from bisect_trt.trial import Trial


@dataclass(frozen=True, eq=False, kw_only=True)
class Unsupported(Fault):
    """Cut out, each of its places fails as the model does."""

    outcome: Outcome
    places: tuple[alike.Place, ...]
    about: Circumstances
    reasons: Mapping[str, str] = field(default_factory=dict)  # The parser's, by node.
    # How it is known to fail inside the model too.
    in_model: Literal["parser_names_it", "right_values_cure", "fails_in_place"] | None = None
    # As `inner`, for the If or Loop of each later place.
    inner_elsewhere: Mapping[int, Fault] = field(default_factory=dict)

    @property
    def gives_no_values(self) -> bool:
        return True


def classify(fault: Unsupported, trial: Trial) -> Iterator[Unsupported]:
    """`trial` has its error, and loses it without these nodes."""
    graph, outcome, good = trial.graph, fault.outcome, fault.about.good
    # An error that shows only next to one of our own splices may be of our making.
    spliced = {name for name in trial.given if name in graph.producer}
    proven = any(spliced.isdisjoint(graph.read_by(place.order)) for place in fault.places)
    fault = replace(fault, proven=proven, in_model="right_values_cure")
    yield fault
    if outcome.status is Status.TIMEOUT:
        return

    trial.listener.step("explain")
    failure, first = Failure.of(graph, outcome), fault.places[0]

    if all(picks_rows(graph.nodes[index]) for index in fault.nodes):  # No output bears on that.
        yield _looked_into(fault)
        return

    def shows(outputs: tuple[str, ...]) -> bool | None:
        result = trial.attempt(outputs=outputs)
        if failure.shown_by(graph, result):
            return True
        return None if result.failed else False

    def everywhere(marks: list[str]) -> tuple[str, ...]:
        return (*marks, *alike.in_every_place(graph, marks, first, fault.places[1:]))

    def cures(marks: list[str]) -> bool:
        return not trial.attempt(everywhere(marks)).failed

    if served := [n for n in trial.outputs if fault.nodes & graph.ancestors([n], trial.given)]:
        triggers = triggering_outputs(trial, victim_of(trial, served), shows, good.extra_outputs)
        fault = replace(fault, triggers=tuple(triggers))
        yield fault
    if outcome.stage != "parse":
        hiders = hiding_marks(trial, first.order, cures, [good.taps])
        fault = replace(fault, hiders=everywhere(hiders))
        yield fault
    yield replace(fault, inner=fault.about.look_inside(fault))


def _looked_into(fault: Unsupported) -> Unsupported:
    """Each place is one node. What their bodies show counts only if each of them shows a cause."""
    inside = {
        place.order[0]: fault.about.look_inside(replace(fault, nodes=place.part.nodes))
        for place in fault.places
    }
    found = {index: inner for index, inner in sorted(inside.items()) if inner is not None}
    if len(found) < len(fault.nodes):
        return fault
    return replace(fault, inner=found.pop(min(found)), inner_elsewhere=found)
