"""The rows on what quantisation costs, for the terminal and the page alike."""

from __future__ import annotations

from bisect_trt.core.findings import Quantisation, QuantiserInfo
from bisect_trt.report.text import more, number, size_of, where


def quantisation_rows(
    cost: Quantisation, most_characters: int = 1 << 30, most_ranked: int | None = None
) -> list[tuple[str, list[str]]]:
    float_side = "the float model" if cost.against == "float model" else "float activations"
    split = [f"Q/DQ model against {float_side}: {size_of(cost.error)}"]
    if cost.engine_error is not None:
        split.append(f"engine against the Q/DQ model: {number(cost.engine_error)}")
    if cost.total_error is not None:
        split.append(f"both together: {number(cost.total_error)}")
    names = ", ".join(cost.exclude)
    if len(names) > most_characters:
        names = f"{len(cost.exclude)} nodes, {where('quantisation.exclude')}"
    loss = [cost.summary]
    if any(each.culprit for each in cost.ranking):
        loss = split  # The finding has the summary.
    elif len(split) > 1:
        loss += split
    ranking = [_line(each) for each in cost.ranking if each.cause][:most_ranked]
    if ranking and (rest := len(cost.ranking) - len(ranking)):
        ranking.append(more(rest, "quantisation.ranking"))
    rows = {
        "Loss": loss,
        "Ranking": ranking,
        "Exclude": ["when you quantise again, leave out:", names] if names else [],
        "Note": [*cost.remarks],
    }
    return [(label, lines) for label, lines in rows.items() if any(lines)]


def _line(q: QuantiserInfo) -> str:
    module = f"In {q.scope}, " if q.scope else ""
    effect = f"{q.name} ({q.dtype} {q.role}) alone gives an error of {number(q.effect)}"
    return f"{module}{effect}. {q.cause.capitalize()}: {q.reason}."
