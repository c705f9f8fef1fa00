"""The terminal's two tables: the errors of tensors, and the layers of an engine."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from rich.text import Text

from bisect_trt.core.findings import Fusion, Measurement
from bisect_trt.report import text as words
from bisect_trt.report.layout import fits, table, text

_STATE_STYLES = {"right": "green", "unjudged": "yellow"}
_ERROR_TITLES = ("tensor", "relative error", "rounding noise", "")
_MOST_LAYERS = 5
_MOST_IN_A_LAYER = 5


def errors(
    groups: Sequence[tuple[str, Sequence[Measurement], str]], most: int, width: int
) -> list[Text]:
    """Each group has a role, its tensors, and its key in the JSON. The worst come first."""
    rows, below = [[text(title, "dim") for title in _ERROR_TITLES]], []
    for role, group, key in groups:
        ranked = words.worst_first(group)
        count = most if len(ranked) > most + 1 else len(ranked)
        rows += [_error_row(role, found) for found in ranked[:count]]
        if rest := ranked[count:]:
            below.append(text(words.more(len(rest), key, words.states_of(rest)), "dim"))
    if not fits(table(rows), width):  # Long names go last, where they push no figure off the edge.
        rows = [[*figures, name] for name, *figures in rows]
    return [*table(rows), *below]


def _error_row(role: str, found: Measurement) -> list[Text]:
    state = words.state_of(found)
    return [
        text(role + found.tensor),
        text(words.error_of(found)),
        text("" if found.noise is None else words.number(found.noise)),
        text(state, _STATE_STYLES.get(state, "bold red")),
    ]


def fusion(engines: Sequence[Fusion], culprits: set[str], width: int) -> list[Text]:
    """One engine layer to a row. The engines stand side by side if they fit into `width`."""
    kept = [_layers_to_show(engine.layers, culprits) for engine in engines]
    path = words.shared_path([name for layers in kept for layer in layers for name in layer])
    columns = []
    for engine, layers in zip(engines, kept, strict=True):
        column = [text(engine.title, "dim"), *(_layer(layer, culprits, path) for layer in layers)]
        if rest := len(engine.layers) - len(layers):
            column.append(text(words.more(rest, "fusion"), "dim"))
        columns.append(column)
    legend = "each bracket is one layer of the engine"
    if path:
        legend += f", with nodes under {path}"
    lines = table(list(itertools.zip_longest(*columns, fillvalue=Text())))
    if not fits(lines, width):
        lines = list(itertools.chain(*columns))
    return [text(legend, "dim"), *lines]


def _layers_to_show(layers: Sequence[tuple[str, ...]], culprits: set[str]) -> list[tuple[str, ...]]:
    """In their own order. If there are too many, those without a culprit are left out first."""
    ranked = sorted(range(len(layers)), key=lambda place: culprits.isdisjoint(layers[place]))
    count = _MOST_LAYERS if len(layers) > _MOST_LAYERS + 1 else len(layers)
    return [layers[place] for place in sorted(ranked[:count])]


def _layer(layer: tuple[str, ...], culprits: set[str], path: str) -> Text:
    shown = layer
    if len(layer) > _MOST_IN_A_LAYER:
        chosen = sorted(layer, key=lambda name: name not in culprits)[: _MOST_IN_A_LAYER - 1]
        shown = tuple(name for name in layer if name in chosen)
    names = [text(name.removeprefix(path), "bold" if name in culprits else "") for name in shown]
    if len(layer) > len(shown):
        names.append(text(f"{len(layer) - len(shown)} more"))
    return Text.assemble("[", Text(" + ").join(names), "]")
