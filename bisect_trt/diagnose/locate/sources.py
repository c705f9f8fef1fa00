"""Where leads come from. Each source is asked only once those before it have led nowhere."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bisect_trt.diagnose.locate.good_model import GoodModel
from bisect_trt.diagnose.locate.lead import Lead, leads_in, leads_in_piece
from bisect_trt.diagnose.locate.locator import Locator
from bisect_trt.diagnose.locate.pieces import wrong_pieces
from bisect_trt.diagnose.locate.stretches import check_stretches, is_faint
from bisect_trt.diagnose.locate.triggers import triggers_of, victim_of
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.trial import Trial

_MOST_PIECES_TRIED = 2


@dataclass(frozen=True, eq=False)
class Clues:
    """One symptom of a trial, and what the sources have learnt of it."""

    trial: Trial
    symptom: Symptom
    good: GoodModel
    locator: Locator
    triggers: list[str] = field(default_factory=list)


def _pieces(clues: Clues) -> Iterator[Lead]:
    if clues.good.extra_outputs or clues.good.own_nodes:
        return  # The difference from the good model is a better lead.
    for piece in itertools.islice(wrong_pieces(clues.trial, clues.symptom), _MOST_PIECES_TRIED):
        yield from leads_in_piece(clues.trial, piece)


def _triggers(clues: Clues) -> Iterator[Lead]:
    trial, good = clues.trial, clues.good
    victim = victim_of(trial, clues.symptom.wrong)
    clues.triggers.extend(triggers_of(trial, victim, Symptom({}), good.extra_outputs))
    yield from good.leads(trial, clues.triggers)


def _stretches(clues: Clues) -> Iterator[Lead]:
    trial = clues.trial
    if trial.context.options.binary or trial.repeats.runs_differ or not is_faint(clues.symptom):
        return
    yield from leads_in(trial, check_stretches(trial, clues.symptom.wrong))


def _unfused_tensors(clues: Clues) -> Iterator[Lead]:
    return clues.locator.unfused_leads()


def _marks(clues: Clues) -> Iterator[Lead]:
    return clues.locator.leads()


# The cheapest come first.
SOURCES: tuple[Callable[[Clues], Iterator[Lead]], ...] = (
    _pieces,
    _triggers,
    _stretches,
    _unfused_tensors,
    _marks,
)
