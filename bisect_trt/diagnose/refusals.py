"""For a model that does not parse, build, start or run: every smallest set of nodes that fails."""

from __future__ import annotations

import time
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import replace

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.classify.unsupported import Unsupported, classify
from bisect_trt.diagnose.explain import stops
from bisect_trt.diagnose.fault import Circumstances
from bisect_trt.diagnose.reduce import alike, failures
from bisect_trt.diagnose.reduce.failures import Failure, Refused
from bisect_trt.diagnose.reproduce.canary import check_engine_works
from bisect_trt.graph.sized import picks_rows
from bisect_trt.numerics.symptom import error_signature
from bisect_trt.thresholds import TELLING_FACTOR
from bisect_trt.trial import Observation, Trial

_MOST_ROUNDS = 20  # Only a round that meets a new cause counts.


def find_refusals(
    trial: Trial, observed: Observation, about: Circumstances
) -> Iterator[Unsupported]:
    outcome = observed.outcome
    _check_blameable(outcome)
    if outcome.stage in ("parse", "build"):
        trial = trial.but(build_only=True)
    if not outcome.named_nodes:
        check_engine_works(trial.context.for_graph, trial.listener, trial)
    return _RefusalSearch(trial, about).run(outcome)


class _RefusalSearch:
    """Each round takes out the nodes that fail, and builds the rest."""

    def __init__(self, whole: Trial, about: Circumstances) -> None:
        self.whole, self.about = whole, about
        self.faults: dict[Hashable, Unsupported] = {}  # By their operators and the engine's reason.

    def run(self, outcome: Outcome) -> Iterator[Unsupported]:
        whole, current, rounds = self.whole, self.whole, 0
        gone: set[int] = set()
        while rounds < _MOST_ROUNDS:
            whole.listener.step("shrink")  # 2. Locate and 3. reduce.
            # Cutting the first trial needs no new reference pass, unless that stopped at a gap.
            source = current if whole.expected.survey.gaps else whole
            named = _without_a_search(current, source, outcome)
            named = named or failures.shrunk(current, source, outcome, gone)
            more = (k in self.faults and not alike.nodes_of(named[k].places) <= gone for k in named)
            rounds += not all(more)
            yield from [self._join(key, each, outcome) for key, each in named.items()]

            whole.listener.step("prove")  # 4. Prove.
            gone.update(*(self.faults[key].nodes for key in named))
            start, rest = time.monotonic(), failures.without(source, gone)
            after = rest.attempt() if rest else None
            quick = (
                time.monotonic() - start < whole.context.deadline(outcome.stage) / TELLING_FACTOR
            )
            if outcome.status is Status.TIMEOUT and (after is None or after.failed or not quick):
                yield replace(self.faults[next(iter(named))], withdrawn=True)
                raise stops.merely_slow(outcome)
            cured = after and not Failure.of(whole.graph, outcome).shown_by(whole.graph, after)
            for key in named:  # 5. Classify.
                fault = self.faults[key]
                if fault.reasons:
                    yield from self._kept(
                        key, [replace(fault, proven=True, in_model="parser_names_it")]
                    )
                elif cured:
                    yield from self._kept(key, classify(fault, fault.trial))
            if rest is None or after is None or not after.failed:
                yield from self._retry_alone()
                return
            if self.about.to_cure and any(_picks_rows(whole, self.faults[k].places) for k in named):
                return  # Most such models are split, and each stage is then diagnosed by itself.
            _check_blameable(after)
            if ours := _names_in(after.message, rest.given - whole.given):
                yield from self._retry_alone()
                raise stops.error_about_our_input(ours[0])
            current, outcome = rest, after
        raise stops.too_many_rounds(_MOST_ROUNDS)

    def _join(self, key: Hashable, new: Refused, outcome: Outcome) -> Unsupported:
        """An engine that stops at its first error shows one place a round. They are one fault."""
        fault = self.faults.pop(key, None) or Unsupported(
            new.trial, "unsupported", outcome=outcome, places=(), about=self.about
        )
        places = (*fault.places, *(p for p in new.places if not p.part.nodes <= fault.nodes))
        fault = replace(fault, places=places, nodes=alike.nodes_of(places), cut=places[0].cut)
        fault = replace(fault, reasons={**fault.reasons, **new.reasons}, shapes=self.about.shapes)
        self.faults[key] = replace(fault, proven=False, in_model=None, triggers=(), hiders=())
        return self.faults[key]

    def _kept(self, key: Hashable, faults: Iterable[Unsupported]) -> Iterator[Unsupported]:
        for fault in faults:
            self.faults[key] = fault
            yield fault

    def _retry_alone(self) -> Iterator[Unsupported]:
        """Nodes whose error outlived them are guilty if it returns with them alone."""
        whole, graph = self.whole, self.whole.graph
        for key, fault in reversed(list(self.faults.items())):
            others = {
                i for other in self.faults.values() if other is not fault for i in other.nodes
            }
            if fault.in_model or not others or fault.cut is None:
                continue
            if (alone := failures.without(whole, others)) is None:
                continue
            outcome, failure = alone.attempt(), Failure.of(graph, fault.cut.attempt())
            # A builder skips nodes that only led to those taken out, which does not clear them.
            skipped = fault.nodes.isdisjoint(graph.ancestors(alone.outputs, alone.given))
            if failure.shown_by(graph, outcome):
                yield from self._kept(key, classify(fault, alone))
            elif outcome.failed:
                continue
            elif skipped and failure.in_cut(alike.among_neighbours(whole, fault.nodes, others)):
                yield replace(fault, proven=True, in_model="fails_in_place")
            else:
                yield replace(self.faults.pop(key), withdrawn=True)


def _without_a_search(current: Trial, source: Trial, outcome: Outcome) -> dict[Hashable, Refused]:
    """The nodes that the parser names, or else those that pick rows and fail alone."""
    named = failures.named_by_parser(source, outcome)
    if not all(_picks_rows(each.trial, each.places) for each in named.values()):
        return named
    # The parser stops at the first of them, and would show one a round.
    picking = failures.picking_rows(current, outcome)
    count = sum(len(each.places) for each in picking.values())
    return picking if count > len(outcome.named_nodes) else named


def _picks_rows(trial: Trial, places: Iterable[alike.Place]) -> bool:
    return all(picks_rows(trial.graph.nodes[index]) for index in alike.nodes_of(places))


def _check_blameable(outcome: Outcome) -> None:
    if outcome.status in (Status.OUT_OF_MEMORY, Status.HARNESS_ERROR):
        raise stops.no_answer(outcome)


def _names_in(message: str, tensors: Collection[str]) -> list[str]:
    plain = error_signature(message)
    return [name for name in sorted(tensors) if error_signature(message, [name]) != plain]
