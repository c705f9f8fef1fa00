"""A fault that differs from run to run, as far as comparing the runs can place it."""

from __future__ import annotations

from collections.abc import Collection, Generator
from dataclasses import dataclass, replace

from bisect_trt.core.experiment import Form
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.lead import Lead
from bisect_trt.diagnose.locate.races import RaceSearch, compare_runs, has_blocks
from bisect_trt.diagnose.locate.triggers import victim_of
from bisect_trt.diagnose.reduce.isolate import isolate
from bisect_trt.trial import Observation, Repeats, Trial

_MOST_NAMED = 48  # A longer list helps nobody, and the ordinary search may still do better.


@dataclass(frozen=True, eq=False)
class Race(Fault):
    """Its nodes read the same in every run, and give different values."""

    target: str = ""
    hidden_inside: bool = False  # Marks among its nodes hide it, so some may be bystanders.
    needs_whole_model: bool = False  # No cut shows it.


def follow_race(
    trial: Trial, observed: Observation, about: Circumstances
) -> Generator[Race, None, tuple[Race | None, list[Lead] | None]]:
    """Returns the fault so far, and leads for the ordinary search, or None if that has no more."""
    trial.listener.step("locate")
    search = RaceSearch(trial, victim_of(trial, observed.symptom.wrong))
    if not search.find_block():
        return None, []
    race = Race(
        trial, "nondeterministic", observation=observed, rate=about.rate, shapes=about.shapes
    )

    def narrowed() -> Race:
        nodes = frozenset(search.suspects)
        trial.suspect(nodes)
        found = replace(race, nodes=nodes, marked=dict(search.moved), target=search.target)
        return replace(found, withdrawn=len(nodes) > _MOST_NAMED)

    race = narrowed()
    if not race.withdrawn:
        yield race
        if about.to_cure:
            return race, None
    trial.listener.step("cut out")
    search.prefetch_narrowing()
    lead = Lead(race.nodes, search.target, growth=1)
    if cut := isolate(trial, lead, observed.outcome.layers, (), ()):
        return race, [Lead(cut.part.nodes, cut.target, growth=0), lead]
    trial.listener.step("locate")
    search.narrow()
    race = narrowed()
    if race.withdrawn:
        return None, []
    hidden_inside = bool(search.hiders) and len(race.nodes) > 1
    race = replace(race, hidden_inside=hidden_inside, needs_whole_model=True)
    yield race
    trial.listener.step("explain")
    if cure := next((name for name in search.hiders if _cures(trial, name)), None):
        yield replace(race, hiders=(cure,))
    return race, None


def race_in(trial: Trial, outputs: Collection[str]) -> Race | None:
    """Places a race in one block, where these outputs are already known to differ between runs.

    That needs no envelope, which at a large batch takes the reference longer than any build.
    """
    trial = trial.but(form=Form.COPY).repeating(Repeats(runs_differ=True))
    trial.listener.step("locate")
    search = RaceSearch(trial, victim_of(trial, outputs))
    if not has_blocks(trial) or not search.find_block():
        return None
    nodes, marked = frozenset(search.suspects), dict(search.moved)
    return Race(trial, "nondeterministic", nodes, marked=marked, target=search.target)


def _cures(trial: Trial, mark: str) -> bool:
    runs = compare_runs(trial, [mark])
    return runs is not None and not runs.moved and not trial.observe([mark]).symptom
