"""For a model that does not parse, build, start or run: every smallest set of nodes that fails."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from bisect_trt.diagnose.classify.wrong_values import Circumstances
from bisect_trt.diagnose.explain import describe, wording
from bisect_trt.diagnose.locate.hiding import hiding_marks
from bisect_trt.diagnose.locate.triggers import triggering_outputs, victim_of
from bisect_trt.diagnose.problem import Session
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.diagnose.reduce import alike
from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.diagnose.reduce.failures import Failure, smallest_failing
from bisect_trt.diagnose.reduce.shrink import Part
from bisect_trt.diagnose.reproduce.canary import check_engine_works
from bisect_trt.errors import InconclusiveError, first_line
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Evidence, Finding
from bisect_trt.numerics.symptom import buried_reason, error_signature
from bisect_trt.trial.trial import Trial

_MOST_ROUNDS = 20  # Only a round that meets a new cause counts.
_FEW_PLACES = 4  # Up to so many are built one by one; more are first built together.
_LONGEST_MESSAGE = 1500

_Complaint = Hashable  # The operators, and the engine's reason less its names and numbers.


@dataclass(frozen=True, eq=False)
class _Refusal:
    trial: Trial
    outcome: Outcome
    places: tuple[Place, ...]
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # The parser's, by node.

    @property
    def nodes(self) -> frozenset[int]:
        return alike.nodes_of(self.places)

    def wording(self, finding: Finding) -> dict[str, Any]:
        places = describe.pattern_in_places(self.trial, self.places)
        return wording.of_failure(finding, self.trial.context.engine, self.outcome.stage, places)


def find_failures(
    trial: Trial, outcome: Outcome, about: Circumstances, session: Session, record: Record
) -> None:
    _check_blameable(outcome)
    if outcome.stage in ("parse", "build"):
        trial = trial.but(build_only=True)
    if not outcome.named_nodes:
        check_engine_works(session, trial, record)

    graph, current, rounds = trial.graph, trial, 0
    heard: dict[_Complaint, _Refusal] = {}
    gone: set[int] = set()
    while rounds < _MOST_ROUNDS:
        record.step("shrink")
        # Cutting the first trial needs no new reference pass, unless that stopped at a gap.
        source = current if trial.expected.survey.gaps else trial
        named = _named_by_parser(source, outcome) or _shrunk(current, source, outcome, gone)
        more_alike = [key in heard and not each.nodes <= gone for key, each in named.items()]
        rounds += not (more_alike and all(more_alike))
        for complaint, refusal in named.items():
            heard[complaint] = _joined(heard.get(complaint), refusal, record)
        refusals = [heard[complaint] for complaint in named]
        numbers = [_record(refusal, about, record) for refusal in refusals]

        record.step("prove")
        gone.update(index for refusal in refusals for index in refusal.nodes)
        start = time.monotonic()
        rest = _without(source, gone)
        after = rest.attempt() if rest else None
        if outcome.status is Status.TIMEOUT:
            quick = time.monotonic() - start < session.engines.budget.deadline(outcome.stage) / 3
            if after is None or after.failed or not quick:
                record.retract(numbers[0])
                raise _merely_slow(outcome)
        again = after is not None and Failure.of(graph, outcome).shown_by(graph, after)
        for number, refusal in zip(numbers, refusals, strict=True):
            _settle(number, refusal, None if after is None else not again, about, record)
        if rest is None or after is None or not after.failed:
            break
        _check_blameable(after)
        if ours := _names_in(after.message, rest.given - trial.given):
            _settle_repeats(trial, heard.values(), about, record)
            raise InconclusiveError(
                f"The search ended at an error about {ours[0]}, which is an input of our making."
            )
        current, outcome = rest, after
    else:
        raise InconclusiveError(f"The search stopped after {_MOST_ROUNDS} rounds of failures.")
    _settle_repeats(trial, heard.values(), about, record)


def _check_blameable(outcome: Outcome) -> None:
    said = first_line(outcome.message)
    if outcome.status is Status.OUT_OF_MEMORY:
        raise InconclusiveError(
            f"The engine ran out of memory at the {outcome.stage} stage, "
            f"which is no node's fault: {said}.",
            "Free some memory, or use smaller shapes or another --workspace.",
        )
    if outcome.status is Status.HARNESS_ERROR:
        raise InconclusiveError(
            f"The engine could not be asked: {said}.", "Run `bisect-trt doctor`."
        )


def _names_in(message: str, tensors: Collection[str]) -> list[str]:
    plain = error_signature(message)
    return [name for name in sorted(tensors) if error_signature(message, [name]) != plain]


def _merely_slow(outcome: Outcome) -> InconclusiveError:
    return InconclusiveError(
        f"The {outcome.stage} stage ran past its deadline, and no small part of the model hangs, "
        "so it may just be slow.",
        "Raise --build-timeout.",
    )


def _named_by_parser(trial: Trial, outcome: Outcome) -> dict[_Complaint, _Refusal]:
    """The nodes that the parser refuses alone too, grouped by operator and reason."""
    graph = trial.graph
    named = {graph.index[name] for name in outcome.named_nodes if name in graph.index} & trial.nodes

    def alone(nodes: Collection[int]) -> Trial | None:
        whole, untied = graph.whole_pairs(nodes), not graph.quantizers.isdisjoint(nodes)
        return trial.cut(whole, apart=graph.written_by(whole), untied=untied)

    def places(names: Collection[str]) -> tuple[Place, ...]:
        """Only the first needs its cut, for the bundle."""
        parts = [Part(frozenset({index})) for index in sorted(map(graph.index.__getitem__, names))]
        return tuple(Place.of(p, alone(p.nodes) if p is parts[0] else None) for p in parts)

    apart = alone(named) if named else None
    groups: dict[_Complaint, dict[str, str]] = defaultdict(dict)
    for name, reason in (apart.attempt().named_nodes if apart else {}).items():
        if graph.index.get(name) in named:
            kind = error_signature(reason).partition(":")[0]
            groups[graph.nodes[graph.index[name]].op_type, kind][name] = outcome.named_nodes[name]
    return {key: _Refusal(trial, outcome, places(said), said) for key, said in groups.items()}


def _joined(earlier: _Refusal | None, refusal: _Refusal, record: Record) -> _Refusal:
    """An engine that stops at its first error may show one place a round. They make one finding."""
    if earlier is None:
        return refusal
    record.retract([fault.nodes for fault in record.faults].index(earlier.nodes))
    reasons = {**earlier.reasons, **refusal.reasons}
    known = earlier.nodes
    more = (place for place in refusal.places if not place.part.nodes <= known)
    return dataclasses.replace(earlier, places=(*earlier.places, *more), reasons=reasons)


def _shrunk(
    trial: Trial, source: Trial, outcome: Outcome, gone: Collection[int]
) -> dict[_Complaint, _Refusal]:
    """The smallest part of `trial` that fails, and the places in `source` that fail as it does."""
    graph = trial.graph
    failure = Failure.of(graph, outcome)
    part = smallest_failing(trial, failure)
    if part is None:
        raise _merely_slow(outcome)
    cut = trial.cut(part.nodes, part.keep, untied=part.untied)
    if cut is None or not failure.resembles(trial.graph, cut.attempt()):
        raise InconclusiveError(
            f"The engine gives a {outcome.status.value} that no cut of the model repeats: "
            f"{first_line(outcome.message)}."
        )
    first = Place.of(part, cut)
    # Each try of a hang would cost a whole deadline.
    others = [] if outcome.status is Status.TIMEOUT else alike.lookalikes(source, first, gone)
    suspects = _failing(source, others, failure)
    # Those that fail alone would make their neighbours seem to fail.
    taken = alike.nodes_of([first, *suspects]).union(gone)
    places = [
        place
        for place in suspects
        if _fails(alike.among_neighbours(source, place.order, taken), failure)
    ]
    operators = tuple(sorted(graph.nodes[index].op_type for index in part.nodes))
    complaint = (part.nodes if alike.has_body(graph, part.nodes) else operators, failure)
    return {(complaint, failure.reason): _Refusal(trial, outcome, (first, *places))}


def _failing(trial: Trial, places: list[Place], failure: Failure) -> list[Place]:
    """Those that fail so when cut out. One build of many, each apart, can clear them all."""
    if len(places) <= _FEW_PLACES:
        return [place for place in places if _fails(place.cut, failure)]
    ends = [name for place in places if place.cut for name in place.cut.outputs]
    keep = [name for place in places for name in place.part.keep]
    apart = set(ends).difference(keep)
    many = trial.cut(alike.nodes_of(places), ends, apart, places[0].part.untied)
    if many is not None and not _attempt(many, failure).failed:
        return []
    half = len(places) // 2
    return _failing(trial, places[:half], failure) + _failing(trial, places[half:], failure)


def _attempt(cut: Trial, failure: Failure) -> Outcome:
    return cut.attempt(parse_only=failure.stage == "parse" and cut.experiment.build_only)


def _fails(cut: Trial | None, failure: Failure) -> bool:
    return cut is not None and failure.resembles(cut.graph, _attempt(cut, failure))


def _without(trial: Trial, nodes: Collection[int]) -> Trial | None:
    graph = trial.graph
    gone = {*nodes, *graph.whole_pairs(nodes) & graph.dequantizers}
    for index in sorted(set(nodes) - graph.quantizers):
        if not all(map(graph.can_cut, graph.writes[index])):
            gone.update(graph.readers(index))
    return trial.splice(trial.leaving(gone), drop=gone)


def _record(refusal: _Refusal, about: Circumstances, record: Record) -> int:
    trial, outcome = refusal.trial, refusal.outcome
    support = () if refusal.reasons else alike.support_of(refusal.places)
    nodes = tuple(
        dataclasses.replace(node, reason=refusal.reasons.get(node.name, ""))
        for node in describe.node_infos(trial, refusal.nodes, support)
    )
    message = next(iter(refusal.reasons.values()), outcome.message)
    opening = message.strip().partition("\n")[0].strip()
    finding = Finding(
        "unsupported",
        proven=False,
        nodes=nodes,
        cause=outcome.status.value,
        message=f"{opening} {buried_reason(message)}".strip()[:_LONGEST_MESSAGE],
        evidence=(Evidence("cut_fails", True, "cut out, it fails with the same error"),),
        shapes=about.shapes,
        remarks=tuple(filter(None, [about.good.remark])),
    )
    finding = dataclasses.replace(finding, **refusal.wording(finding))
    return record.add(Fault(finding, trial, refusal.places[0].cut, refusal.nodes), "fails")


def _settle(
    number: int, refusal: _Refusal, cured: bool | None, about: Circumstances, record: Record
) -> None:
    """`cured` is whether the error goes with these nodes. None if they cannot be taken out."""
    trial, graph, outcome = refusal.trial, refusal.trial.graph, refusal.outcome
    evidence = record.faults[number].finding.evidence[:1]
    if refusal.reasons:
        named = Evidence("parser_names_it", True, "the parser names it inside the model too")
        record.amend(number, proven=True, evidence=(*evidence, named))
        return
    if not cured:
        return
    # An error that shows only next to one of our own splices may be of our making.
    beside_splice = all(
        any(n in trial.given and n in graph.producer for n in graph.read_by(place.order))
        for place in refusal.places
    )
    gone = Evidence("right_values_cure", True, "without it, the rest of the model loses that error")
    record.amend(number, proven=not beside_splice, evidence=(*evidence, gone))
    if outcome.status is Status.TIMEOUT:
        return

    record.step("explain")
    failure = Failure.of(graph, outcome)

    def shows(outputs: tuple[str, ...]) -> bool | None:
        result = trial.attempt(outputs=outputs)
        return True if failure.shown_by(graph, result) else None if result.failed else False

    served = [
        name for name in trial.outputs if refusal.nodes & graph.ancestors([name], trial.given)
    ]
    if served:
        victim = victim_of(trial, served)
        triggers = triggering_outputs(trial, victim, shows, about.good.extra_outputs)
        record.amend(number, triggered_by=tuple(triggers))
    if outcome.stage != "parse":
        first = refusal.places[0]

        def everywhere(marks: list[str]) -> list[str]:
            more = alike.in_every_place(graph, marks, first, refusal.places[1:])
            return [*marks, *more]

        def cures(marks: list[str]) -> bool:
            return not trial.attempt(everywhere(marks)).failed

        hiders = hiding_marks(trial, first.order, cures, [about.good.taps])
        record.amend(number, hidden_by=tuple(everywhere(hiders)))
    if inner := about.look_inside(record.faults[number]):
        record.amend(number, nodes=inner.nodes, remarks=inner.remarks)
    record.amend(number, **refusal.wording(record.faults[number].finding))


def _settle_repeats(
    trial: Trial, refusals: Collection[_Refusal], about: Circumstances, record: Record
) -> None:
    """Nodes whose error outlived them are guilty if it returns with them alone. Else we made it."""
    for number, fault in reversed(list(enumerate(record.faults))):
        others = {index for other in record.faults if other is not fault for index in other.nodes}
        if len(fault.finding.evidence) > 1 or not others or fault.cut is None:
            continue
        alone = _without(trial, others)
        if alone is None:
            continue
        outcome, failure = alone.attempt(), Failure.of(trial.graph, fault.cut.attempt())
        places = next(refusal.places for refusal in refusals if refusal.nodes == fault.nodes)
        if failure.shown_by(trial.graph, outcome):
            _settle(number, _Refusal(alone, outcome, places), True, about, record)
        elif not outcome.failed:
            # A builder skips nodes that only led to those taken out, which does not clear them.
            skipped = fault.nodes.isdisjoint(trial.graph.ancestors(alone.outputs, alone.given))
            if skipped and _fails(alike.among_neighbours(trial, fault.nodes, others), failure):
                near = Evidence("fails_in_place", True, "it fails among its neighbours too")
                record.amend(number, proven=True, evidence=(*fault.finding.evidence, near))
            else:
                record.retract(number)
