"""A fault that differs from run to run and needs the whole of a large model."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace

from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.locator import Lead
from bisect_trt.diagnose.locate.races import RaceSearch, compare_runs
from bisect_trt.diagnose.locate.triggers import victim_of
from bisect_trt.diagnose.reduce.isolate import isolate
from bisect_trt.trial import Observation, Trial

_MOST_NAMED = 48  # A longer list helps nobody, and the ordinary search may still do better.


@dataclass(frozen=True, eq=False)
class Race(Fault):
    """Its nodes read the same in every run, and give different values."""

    target: str = ""
    hidden_inside: bool = False  # Marks among its nodes hide it, so some may be bystanders.


def follow_race(
    trial: Trial, seen: Observation, about: Circumstances
) -> Generator[Race, None, list[Lead] | None]:
    """Returns None once it has yielded the fault, or else leads for the ordinary search."""
    trial.listener.step("locate")
    search = RaceSearch(trial, victim_of(trial, seen.symptom.wrong))
    if not search.find_block():
        return []
    trial.suspect(search.suspects)
    trial.listener.step("cut out")
    search.prefetch_narrowing()
    lead = Lead(frozenset(search.suspects), search.target, growth=1)
    if isolate(trial, lead, seen.outcome.layers, (), ()) is not None:
        return [lead]
    trial.listener.step("locate")
    search.narrow()
    trial.suspect(nodes := frozenset(search.suspects))
    if len(nodes) > _MOST_NAMED:
        return []

    race = Race(trial, "nondeterministic", nodes, False, seen, None, search.moved, about.rate)
    race = replace(race, shapes=about.shapes, target=search.target)
    yield (race := replace(race, hidden_inside=bool(search.hiders) and len(nodes) > 1))
    trial.listener.step("explain")
    if cure := next((name for name in search.hiders if _cures(trial, name)), None):
        yield replace(race, hiders=(cure,))
    return None


def _cures(trial: Trial, mark: str) -> bool:
    runs = compare_runs(trial, [mark])
    return runs is not None and not runs.moved and not trial.observe([mark]).symptom
