"""Error against depth, on a log scale, over the band that rounding explains."""

from __future__ import annotations

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from bisect_trt.core.findings import Finding, Point, has_evidence
from bisect_trt.report.html.markup import figure, shortened, svg, tag
from bisect_trt.report.text import number
from bisect_trt.thresholds import ENVELOPE_FACTOR

_WIDTH, _HEIGHT = 960, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 940, 48, 258
_NON_FINITE_ROW = 32
_CAPTION = (
    "● right, ▲ wrong, as seen in the engine. A hollow one was computed by the reference from the "
    "culprit's wrong values. The band runs from rounding noise to ten times that, and an error "
    "above it counts as wrong."
)


def depth_chart(finding: Finding, points: Sequence[Point]) -> Element | None:
    sizes = [value for p in points for value in (p.error, p.noise) if value and value > 0]
    sizes += [ENVELOPE_FACTOR * p.noise for p in points if p.noise and p.noise > 0]
    if len(points) < 2 or not sizes:
        return None
    high = min(math.ceil(math.log10(min(max(sizes), 1e30))), 30)
    low = min(max(math.floor(math.log10(min(sizes))), -9), high - 2)
    first, last = min(p.depth for p in points), max(p.depth for p in points)

    def x(depth: int) -> float:
        return _LEFT + 8 + (_RIGHT - _LEFT - 16) * (depth - first) / max(last - first, 1)

    def y(error: float) -> float:
        exponent = min(max(math.log10(max(error, 1e-300)), low), high)
        return _BOTTOM - (_BOTTOM - _TOP) * (exponent - low) / (high - low)

    parts = []
    for exponent in range(low, high + 1, (high - low) // 8 + 1):
        level = y(10.0**exponent)
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=level, y2=level, class_="grid"))
        parts.append(
            tag(
                "text",
                f"1e{exponent}" if abs(exponent) > 2 else f"{10**exponent:g}",
                x=_LEFT - 6,
                y=level + 4,
                class_="end",
            )
        )
    for depth in dict.fromkeys(first + (last - first) * step // 5 for step in range(6)):
        parts.append(tag("text", str(depth), x=x(depth), y=_BOTTOM + 16, class_="middle"))
    parts.append(
        tag("text", "node, in running order", x=_WIDTH / 2, y=_HEIGHT - 6, class_="middle")
    )

    noisy = [(x(p.depth), p.noise) for p in points if p.noise]
    edge = [(at, y(ENVELOPE_FACTOR * noise)) for at, noise in noisy]
    edge += [(at, y(noise)) for at, noise in reversed(noisy)]
    parts.append(
        tag("polygon", points=" ".join(f"{a:.0f},{b:.0f}" for a, b in edge), class_="band")
    )

    made = {tensor.name for node in finding.nodes for tensor in node.outputs}
    if places := [x(point.depth) for point in points if point.tensor in made]:
        parts += [tag("line", x1=at, x2=at, y1=18, y2=_BOTTOM, class_="culprit") for at in places]
        others = f" and {len(finding.nodes) - 1} more" if len(finding.nodes) > 1 else ""
        label = f"culprit: {shortened(finding.nodes[0].name, 44)}{others}"
        side = "end" if places[0] > _WIDTH / 2 else "start"
        parts.append(tag("text", label, x=places[0], y=12, class_=f"strong {side}"))
    shown = [point for point in points if point.state]
    if any(point.error is None for point in shown):
        parts.append(tag("text", "NaN/inf", x=_LEFT - 6, y=_NON_FINITE_ROW + 4, class_="end"))
    for point in shown:
        level = _NON_FINITE_ROW if point.error is None else y(point.error)
        parts.append(_mark(point, x(point.depth), level))
    title = "Error against depth"
    caption = _CAPTION
    if has_evidence(finding, "runs_part_here"):
        caption += " Inner tensors are compared between two runs."
    return figure(title, svg(_WIDTH, _HEIGHT, title, *parts), caption)


def _mark(point: Point, x: float, y: float) -> Element:
    size = "NaN or infinite" if point.error is None else number(point.error)
    hint = tag("title", f"{point.tensor}: {size}")
    hollow = " hollow" if point.carried else ""
    if point.state in ("right", "unjudged"):
        return tag("circle", hint, cx=x, cy=y, r=3, class_=f"right{hollow}")
    return tag("path", hint, d=f"M{x:.1f} {y - 5:.1f}l4.5 8h-9z", class_=f"wrong{hollow}")
