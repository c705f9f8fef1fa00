"""What the terminal's rows are made of. All goes through `Text`, so no name is read as markup."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bisect_trt.findings import Fusion, Measurement
from bisect_trt.report import text as words
from bisect_trt.report.prefix import Prefix

Row = tuple[str, RenderableType]
LABEL_WIDTH = 9
_STATE_STYLES = {"right": "green", "unjudged": "yellow"}
_GAP = 2
_MOST_LAYERS = 5
_MOST_IN_A_LAYER = 5


def text(content: str, style: str = "") -> Text:
    return Text(words.printable(content), style, overflow="fold")


def lines(items: Iterable[str | Text]) -> Text:
    return Text("\n", overflow="fold").join(text(i) if isinstance(i, str) else i for i in items)


def first_lines(items: Sequence[str | Text], most: int, key: str) -> Text:
    """At most that many, of which the last says where the rest are: under `key` in the JSON."""
    if len(items) > most:
        items = [*items[: most - 1], text(words.more(len(items) - most + 1, key), "dim")]
    return lines(items)


def grid(rows: Iterable[Row]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="bold cyan", width=LABEL_WIDTH - 1, no_wrap=True)
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(label, content)
    return table


def errors(groups: Sequence[tuple[str, Sequence[Measurement], str]], most: int) -> Group:
    """Each group has a role, its tensors, and its key in the JSON. The worst come first."""
    table, below = _table(), []
    table.add_column("tensor", overflow="fold")
    for title in ("error", "noise", ""):
        table.add_column(title, no_wrap=True)
    for role, group, key in groups:
        ranked = words.worst_first(group)
        count = most if len(ranked) > most + 1 else len(ranked)
        for found in ranked[:count]:
            state = words.state_of(found)
            table.add_row(
                text(role + found.tensor),
                words.error_of(found),
                "" if found.noise is None else words.number(found.noise),
                text(state, _STATE_STYLES.get(state, "bold red")),
            )
        if rest := ranked[count:]:
            below.append(text(words.more(len(rest), key, words.states_of(rest)), "dim"))
    return Group(table, *below)


def fusion(engines: Sequence[Fusion], culprits: set[str], width: int) -> Group:
    """One engine layer to a row. The engines stand side by side if they fit into `width`."""
    kept = [_chosen(engine.layers, culprits) for engine in engines]
    prefix = Prefix.of(name for layers in kept for layer in layers for name in layer)
    titles = [text(prefix.within(engine.title), "dim") for engine in engines]
    columns = [[_layer(layer, culprits, prefix) for layer in layers] for layers in kept]
    for engine, column in zip(engines, columns, strict=True):
        if rest := len(engine.layers) - len(column):
            column.append(text(words.more(rest, "fusion"), "dim"))
    columns = [[title, *column] for title, column in zip(titles, columns, strict=True)]
    legend = [text(line, "dim") for line in prefix.legend]
    if sum(max(cell_len(cell.plain) for cell in c) + _GAP for c in columns) - _GAP > width:
        return Group(*itertools.chain(*columns), *legend)
    table = _table(show_header=False)
    for row in itertools.zip_longest(*columns):
        table.add_row(*row)
    return Group(table, *legend)


def _chosen(layers: Sequence[tuple[str, ...]], culprits: set[str]) -> list[tuple[str, ...]]:
    """In their own order, with those of the culprits the last to go."""
    ranked = sorted(range(len(layers)), key=lambda place: culprits.isdisjoint(layers[place]))
    count = _MOST_LAYERS if len(layers) > _MOST_LAYERS + 1 else len(layers)
    return [layers[place] for place in sorted(ranked[:count])]


def _layer(layer: tuple[str, ...], culprits: set[str], prefix: Prefix) -> Text:
    shown = layer
    if len(layer) > _MOST_IN_A_LAYER:
        chosen = sorted(layer, key=lambda name: name not in culprits)[: _MOST_IN_A_LAYER - 1]
        shown = tuple(name for name in layer if name in chosen)
    names = [text(prefix.short(name), "bold" if name in culprits else "") for name in shown]
    more = [Text(f"{len(layer) - len(shown)} more")] * (len(layer) > len(shown))
    return Text.assemble("[", Text(" + ").join(names + more), "]", overflow="fold")


def _table(show_header: bool = True) -> Table:
    padding = (0, _GAP, 0, 0)
    return Table(
        box=None, padding=padding, pad_edge=False, header_style="dim", show_header=show_header
    )
