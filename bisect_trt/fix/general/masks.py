"""Replaces a NonZero whose rows are only scattered back: every row is computed, and a mask picks.

That is equal only if no row affects another, which the cross-check tests with a mask of its own.
"""

from __future__ import annotations

from collections.abc import Collection

from bisect_trt.graph.annotations import drop_annotations
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.rename import rename_tensors
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.sized import picks_rows
from bisect_trt.graph.tensor import BOOL, concat, count_to, operand, product, tensor

_ON_EVERY_ROW = "/on every row"


def on_every_row(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """Replaces these NonZeros and all others that can go, as one mask often has several."""
    pickers = only_scattered_back(graph)
    sources, scatters, _ = _follow(graph, pickers)
    chosen = [graph.nodes[index].name for index in sorted(pickers)]
    if set(chosen).isdisjoint(names):
        return []

    def rewrite(site: Site) -> str:
        if site.node.op_type == "NonZero":
            return _every_index(site)
        return _masked_scatter(site, graph.nodes[min(sources[site.inputs[1]])].input[0])

    wanted = {*chosen, *(graph.nodes[index].name for index in scatters)}
    if set(editor.replace(wanted, rewrite)) != wanted:
        return []
    # They hold other rows than before, and so must not be taken for the original's.
    drop_annotations(editor.model.graph, sources, graph)
    rename_tensors(editor.model, lambda name: name + _ON_EVERY_ROW if name in sources else name)
    return chosen


def only_scattered_back(graph: Graph) -> set[int]:
    pickers = {index for index, node in enumerate(graph.nodes) if node.op_type == "NonZero"}
    while leaking := _follow(graph, pickers)[2]:
        pickers -= leaking
    return pickers


def _follow(graph: Graph, pickers: set[int]) -> tuple[dict[str, set[int]], list[int], set[int]]:
    """The pickers behind each tensor of picked rows, the scatters that end those, and the pickers
    whose rows get out some other way."""
    sources: dict[str, set[int]] = {}
    scatters, leaking = [], set()
    for index, node in enumerate(graph.nodes):
        behind = {picker for name in graph.reads[index] for picker in sources.get(name, ())}
        if picks_rows(node):
            leaking |= behind
            behind = pickers & {index}
        elif node.op_type == "ScatterND" and node.input[0] not in sources:
            if len(sources.get(node.input[1], ())) == 1:
                scatters.append(index)
                continue
        if behind:
            sources.update(dict.fromkeys(graph.writes[index], behind))
    leaking.update(picker for name in graph.outputs for picker in sources.get(name, ()))
    return sources, scatters, leaking


def _every_index(site: Site) -> str:
    sizes = operand(site, 0).sizes
    require(sizes)
    places = count_to(site, product(site, sizes))
    axes = (places // product(site, sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))
    return concat([each.unsqueeze(0) for each in axes], 0).name


def _masked_scatter(site: Site, mask: str) -> str:
    data, places, updates = (operand(site, position) for position in range(3))
    reduction = site.attribute("reduction", "none")
    require(places.rank == 2 and reduction in ("none", "add"))
    picked = tensor(site, mask).cast(BOOL).reshape(-1).on_axis(updates.rank - 1)
    before = data.op("GatherND", places)
    after = updates + before if reduction == "add" else updates
    return data.op("ScatterND", places, after.where(picked, before)).name
