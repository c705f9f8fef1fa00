"""Nodes that are worth cutting out, and the leads that a wrong stretch or piece gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bisect_trt.diagnose.locate.pieces import Piece
from bisect_trt.diagnose.locate.stretches import Stretches
from bisect_trt.trial import Trial

_MOST_STRETCHES_TRIED = 4


@dataclass(frozen=True)
class Lead:
    """Nodes that are worth cutting out, and the wrong tensor that points at them."""

    nodes: frozenset[int]
    target: str | None = None
    growth: int = 2  # How many times the cut may double in radius before the lead is given up.
    final: bool = False  # Its inputs were seen right, and no mark can narrow it further.
    cleared: frozenset[int] = frozenset()  # Other nodes, which were right in their pieces.


def leads_in(trial: Trial, stretches: Stretches | None) -> Iterator[Lead]:
    if stretches is not None:
        for end in stretches.wrong[:_MOST_STRETCHES_TRIED]:
            yield from leads_in_stretch(trial, stretches, end)


def leads_in_stretch(trial: Trial, stretches: Stretches, end: str) -> Iterator[Lead]:
    return _leads_among(trial, Lead(stretches.nodes(end) - stretches.excused, end, growth=1))


def leads_in_piece(trial: Trial, piece: Piece | None) -> Iterator[Lead]:
    if piece is not None:
        yield from _leads_among(trial, Lead(piece.nodes, piece.end, 0, cleared=piece.cleared))


def _leads_among(trial: Trial, lead: Lead) -> Iterator[Lead]:
    """Yields a node of the lead that is wrong by itself, if there is one, and then the lead."""
    graph = trial.graph
    computing = lead.nodes - graph.derived
    made = graph.written_by(computing)
    ends = [name for name in made if name == lead.target]
    if len(computing) > 1 and (apart := trial.cut(computing, ends, made)):
        for name in list(apart.observe().symptom.wrong)[:1]:
            yield replace(lead, nodes=frozenset({graph.producer[name]}), target=name, growth=0)
    yield lead
