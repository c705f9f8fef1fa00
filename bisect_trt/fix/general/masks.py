"""Replaces a NonZero whose rows are only scattered back: every row is computed, and a mask picks.

That is equal only if no row affects another, which `rows` shows from the operators. The cross-check
then tests it with a mask of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping

import onnx

from bisect_trt.fix.general.rows import RowFollower
from bisect_trt.fix.general.rows.mask_origin import copies_behind, first_alike
from bisect_trt.fix.general.rows.places import coordinates
from bisect_trt.fix.general.rows.step import Count, Sizes, Step, merged, on_axes, row_axis
from bisect_trt.graph.annotations import drop_annotations
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.rename import rename_tensors
from bisect_trt.graph.site import NotApplicableError, Site, require
from bisect_trt.graph.sized import picks_rows
from bisect_trt.graph.tensor import BOOL, concat, count_to, operand, product, tensor

_ON_EVERY_ROW = "/on every row"


def on_every_row(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """Replaces these NonZeros and all others that can go, as one mask often has several."""
    pickers = _replaceable(graph, editor)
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


def only_scattered_back(graph: Graph, unfit: Collection[int] = ()) -> set[int]:
    nonzeros = {index for index, node in enumerate(graph.nodes) if node.op_type == "NonZero"}
    pickers = nonzeros.difference(unfit)
    while leaking := _follow(graph, pickers)[2]:
        pickers -= leaking
    return pickers


def _replaceable(graph: Graph, editor: Editor) -> set[int]:
    """Those of them whose rows are treated one by one on the way."""
    if not (pickers := only_scattered_back(graph)):
        return pickers
    follower, unfit = RowFollower(graph, editor), set[int]()
    alike = first_alike(graph, graph.read_by(pickers))
    while True:
        sources, scatters, _ = _follow(graph, pickers)
        follower.follow(pickers, lambda step: _picked(graph, step, alike), scatters)
        for index in scatters:
            picker = graph.nodes[min(sources[graph.nodes[index].input[1]])]
            if not _puts_rows_back(follower, graph.nodes[index], picker):
                unfit.update(p for name in graph.reads[index] for p in sources.get(name, ()))
        if pickers.isdisjoint(unfit):
            return pickers
        pickers = only_scattered_back(graph, unfit)


def _picked(graph: Graph, step: Step, alike: Mapping[str, str]) -> Sizes:
    """A copy of a mask with more axes at the end picks the same rows, each several times over."""
    shape, chain = step.shape(0), copies_behind(graph, step.site.inputs[0])
    origin = chain[0]
    for copy, source in itertools.pairwise(chain):
        if not _keeps_first_axes(step.at(graph.nodes[graph.producer[copy]])):
            break
        origin = source
    own = list(step.shape_of(origin))
    while own and own[-1] == 1:
        own.pop()
    return len(shape), merged((Count(alike.get(origin, origin)), *shape[len(own) :]))


def _keeps_first_axes(step: Step) -> bool:
    rank = len(step.shape(0))
    if step.site.node.op_type == "Unsqueeze":
        axes = step.setting("axes", 1)
        return min(on_axes(axes, rank + len(axes)), default=rank) == rank
    return len(step.shape_of(step.site.node.output[0])) == rank


def _puts_rows_back(follower: RowFollower, scatter: onnx.NodeProto, picker: onnx.NodeProto) -> bool:
    """Each to a place of its own, since one that is not picked writes back what was there."""
    _, places, updates = scatter.input
    rows = follower.known.rows
    if places not in rows or updates not in rows:
        return False
    axis, count = row_axis(rows[places])
    if axis != 0 or not count.matches(rows[updates][0]):
        return False
    try:
        held = coordinates(follower, places)
        mask = follower.step(picker).shape(0)
    except NotApplicableError:
        return False
    return all(axis in held for axis, size in enumerate(mask) if size != 1)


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
