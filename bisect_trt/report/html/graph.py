"""The nodes around a culprit. Each layer of the engine is a box, with its nodes stacked inside."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from xml.etree.ElementTree import Element

from bisect_trt.core.findings import Finding, Fusion, NodeInfo, Picture, Point
from bisect_trt.report.html.markup import figure, shortened, svg, tag
from bisect_trt.report.text import number

_NODE_WIDTH, _NODE_HEIGHT = 190, 38
_INNER_GAP, _RANK_GAP, _COLUMN_GAP, _PADDING = 14, 30, 34, 7
_MARGIN = 36
_MOST_NODES = 200
Place = tuple[float, float]


def graphs(finding: Finding, picture: Picture) -> list[Element]:
    """The user's engine, and beside it one that is right, if the search built one."""
    nodes = picture.nodes[:_MOST_NODES]
    if not nodes:
        return []
    culprits = {node.name for node in finding.nodes}
    errors = {point.tensor: point for point in picture.points if point.state}
    engines = picture.layers[:2] or (Fusion("Around the culprit", ()),)
    undrawn = len(culprits.difference(node.name for node in nodes))
    figures = []
    for position, engine in enumerate(engines):
        is_users = position == 0
        drawn = _draw(nodes, engine, culprits, errors if is_users else {}, engine.without)
        caption = []
        if engine.layers:
            caption.append("A dashed box is one layer of the engine.")
        if engine.without:
            caption.append("Dotted nodes are not in this one.")
        if is_users:
            caption.append("Heavy borders mark the culprit.")
        if is_users and undrawn:
            caption.append(f"{undrawn} more of its nodes lie elsewhere.")
        title = engine.title[:1].upper() + engine.title[1:]
        figures.append(figure(title, drawn, " ".join(caption)))
    return figures


def _draw(
    nodes: Sequence[NodeInfo],
    engine: Fusion,
    culprits: Collection[str],
    errors: Mapping[str, Point],
    absent: Collection[str],
) -> Element:
    maker = {tensor.name: node.name for node in nodes for tensor in node.outputs}
    parents = {n.name: [maker[t.name] for t in n.inputs if t.name in maker] for n in nodes}
    layer_of = {name: i for i, layer in reversed(list(enumerate(engine.layers))) for name in layer}
    stacks: dict[object, list[str]] = {}
    for node in nodes:
        stacks.setdefault(layer_of.get(node.name, node.name), []).append(node.name)
    places, width, height = _lay_out(list(stacks.values()), parents)

    parts = [_box(names, places) for key, names in stacks.items() if isinstance(key, int)]
    parts += [
        _edge(places[parent], places[n]) for n in parents for parent in dict.fromkeys(parents[n])
    ]
    for node in nodes:
        point = next((errors[t.name] for t in node.outputs if t.name in errors), None)
        style = "absent" if node.name in absent else "culprit" if node.name in culprits else ""
        parts.append(_node(node, places[node.name], point, style))
    return svg(width, height, f"The graph around the culprit: {engine.title}", *parts)


def _lay_out(
    stacks: list[list[str]], parents: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Place], float, float]:
    """A stack goes below all that feed it, and as near to under them as there is room."""
    order = {name: position for position, name in enumerate(parents)}
    rank_of: dict[str, int] = {}
    ranks: dict[int, list[list[str]]] = {}
    for stack in sorted(stacks, key=lambda names: order[names[-1]]):
        above = (rank_of[p] for name in stack for p in parents[name] if p in rank_of)
        rank = max(above, default=-1) + 1
        rank_of.update(dict.fromkeys(stack, rank))
        ranks.setdefault(rank, []).append(stack)

    places: dict[str, Place] = {}

    def under_parents(stack: list[str]) -> float:
        return min((places[p][0] for n in stack for p in parents[n] if p in places), default=0)

    top, step = 2.0 * _PADDING, _NODE_HEIGHT + _INNER_GAP
    for rank in sorted(ranks):
        free = float(_MARGIN)
        for stack in sorted(ranks[rank], key=under_parents):
            left = max(free, under_parents(stack))
            places.update((name, (left, top + row * step)) for row, name in enumerate(stack))
            free = left + _NODE_WIDTH + _COLUMN_GAP
        top += max(map(len, ranks[rank])) * step - _INNER_GAP + _RANK_GAP
    width = max(x for x, _ in places.values()) + _NODE_WIDTH + _MARGIN
    return places, width, top - _RANK_GAP + 2 * _PADDING


def _box(names: Sequence[str], places: Mapping[str, Place]) -> Element:
    (x, top), (_, last) = places[names[0]], places[names[-1]]
    size = {"width": _NODE_WIDTH + 2 * _PADDING, "height": last - top + _NODE_HEIGHT + 2 * _PADDING}
    return tag("rect", x=x - _PADDING, y=top - _PADDING, **size, rx=9, class_="layer")


def _edge(source: Place, target: Place) -> Element:
    (x1, y1), (x2, y2) = source, target
    if x1 == x2 and y2 - y1 > _NODE_HEIGHT + _RANK_GAP + 1:  # Round the nodes in between.
        y1, y2, bulge = y1 + _NODE_HEIGHT / 2 + 4, y2 + _NODE_HEIGHT / 2 - 4, x1 - _MARGIN
        path = f"M{x1} {y1}C{bulge} {y1} {bulge} {y2} {x2} {y2}m-6 -4l6 4l-6 4"
    else:
        x1, x2, y1 = x1 + _NODE_WIDTH / 2, x2 + _NODE_WIDTH / 2, y1 + _NODE_HEIGHT
        bend = y2 - min(_RANK_GAP, abs(y2 - y1)) * 0.7
        path = f"M{x1} {y1}C{x1} {y2 - 4} {x2} {bend} {x2} {y2}m-4 -6l4 6l4 -6"
    return tag("path", d=path, class_="edge")


def _node(node: NodeInfo, place: Place, point: Point | None, style: str) -> Element:
    x, y = place
    state, said = "", ""
    if point is not None:
        state = "right" if point.state in ("right", "unjudged") else "wrong"
        size = "NaN/inf" if point.error is None else number(point.error)
        said = f"{'✓' if state == 'right' else '✗'} {size}"
    strength = 1.0 if point is None or point.error is None else min(point.error, 1.0) ** 0.3
    box = {"x": x, "y": y, "width": _NODE_WIDTH, "height": _NODE_HEIGHT, "rx": 5}
    room = 14 if said else 24
    operator = node.op_type if len(node.op_type) <= room else node.op_type[: room - 1] + "…"
    return tag(
        "g",
        tag("title", ", ".join(filter(None, (node.name, node.scope, node.source)))),
        tag("rect", **box, class_="ground"),
        tag("rect", **box, class_="tint", opacity=0.4 * strength if state == "wrong" else 0.14),
        tag("rect", **box, class_="outline"),
        tag("text", operator, x=x + 7, y=y + 15, class_="strong"),
        tag("text", said, x=x + _NODE_WIDTH - 7, y=y + 15, class_="end ink"),
        tag("text", shortened(node.name, 26), x=x + 7, y=y + 31, class_="name"),
        class_=f"node {state} {style}",
    )
