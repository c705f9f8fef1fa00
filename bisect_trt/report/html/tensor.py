"""Inside the first wrong tensor: where the error lies, and which values came out."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from bisect_trt.core.findings import HeatMap
from bisect_trt.report.html.markup import figure, svg, tag
from bisect_trt.report.text import number

_SIDE, _LEFT, _TOP = 230, 56, 22
_WIDTH, _HEIGHT = _LEFT + _SIDE + 14, _TOP + _SIDE + 38


def heat_map(heat: HeatMap, rank: int) -> Element | None:
    if not heat.cells or not all(heat.cells) or len(heat.axes) != 2 or len(heat.sizes) != 2:
        return None
    cells = [value for row in heat.cells for value in row]
    worst = max((value for value in cells if value is not None), default=0.0)
    height, width = _SIDE / len(heat.cells), _SIDE / len(heat.cells[0])
    scale = f"Full shade: an error of {number(worst)}."
    strongest = 1.0
    if None in cells:  # Finite errors get half of the shade at most, so that these stand out.
        scale, strongest = "Full shade: NaN or infinity.", 0.5
    parts = []
    for down, row in enumerate(heat.cells):
        for across, value in enumerate(row):
            x, y = _LEFT + across * width, _TOP + down * height
            share = 1.0 if value is None else strongest * value / (worst or 1)
            if share > 0.01:
                box = {"x": x, "y": y, "width": width, "height": height}
                parts.append(tag("rect", **box, opacity=round(share, 2), class_="cell"))
    names = [_axis_name(axis, rank) for axis in heat.axes]
    ends = [("0", str(size - 1)) for size in heat.sizes]
    title = f"By {names[0]} and {names[1]}"
    picture = svg(_WIDTH, _HEIGHT, title, *parts, *_frame(names[1], ends[1], names[0], ends[0]))
    return figure(title, picture, f"{scale} Each cell shows its worst element.")


def value_plot(values: Sequence[Sequence[float | None]]) -> Element | None:
    pairs = [(pair[0], pair[1]) for pair in values if len(pair) == 2 and pair[0] is not None]
    finite = [value for pair in pairs for value in pair if value is not None]
    if not finite:
        return None
    low, high = min(finite), max(finite)

    def along(value: float) -> float:
        return 4 + (_SIDE - 8) * (value / 2 - low / 2) / (high / 2 - low / 2 or 1)

    bottom = _TOP + _SIDE
    parts = [tag("line", x1=_LEFT, y1=bottom, x2=_LEFT + _SIDE, y2=_TOP, class_="diagonal")]
    for expected, actual in pairs:
        y = _TOP - 8 if actual is None else bottom - along(actual)
        parts.append(tag("circle", cx=_LEFT + along(expected), cy=y, r=2.2, class_="value"))
    if any(actual is None for _, actual in pairs):
        parts.append(tag("text", "NaN/inf", x=_LEFT - 6, y=_TOP - 6, class_="end"))
    ends = (f"{low:.3g}", f"{high:.3g}")
    title = "Expected against actual"
    picture = svg(_WIDTH, _HEIGHT, title, *parts, *_frame("expected", ends, "actual", ends[::-1]))
    return figure(title, picture, "A sample, with the worst. Right values lie on the line.")


def _axis_name(axis: int, rank: int) -> str:
    usual = {4: ("batch", "channel", "row", "column"), 3: ("batch",), 2: ("batch",)}.get(rank, ())
    return usual[axis] if 0 <= axis < len(usual) else f"axis {axis}"


def _frame(
    across: str, left_right: Sequence[str], down: str, top_bottom: Sequence[str]
) -> list[Element]:
    bottom, middle = _TOP + _SIDE, _TOP + _SIDE / 2
    return [
        tag("rect", x=_LEFT, y=_TOP, width=_SIDE, height=_SIDE, class_="frame"),
        tag("text", left_right[0], x=_LEFT, y=bottom + 15),
        tag("text", left_right[1], x=_LEFT + _SIDE, y=bottom + 15, class_="end"),
        tag("text", across, x=_LEFT + _SIDE / 2, y=bottom + 28, class_="middle"),
        tag("text", top_bottom[0], x=_LEFT - 6, y=_TOP + 10, class_="end"),
        tag("text", top_bottom[1], x=_LEFT - 6, y=bottom, class_="end"),
        tag("text", down, class_="middle", transform=f"translate(30 {middle:.0f}) rotate(-90)"),
    ]
