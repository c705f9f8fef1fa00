"""The ranking, error against the share left quantised, and each culprit's values in its range."""

from __future__ import annotations

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from bisect_trt.core.findings import Quantisation, QuantiserInfo
from bisect_trt.report.html.markup import figure, shortened, svg, tag
from bisect_trt.report.text import more, number, size_of

_WIDTH, _HEIGHT = 460, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 440, 22, 150
_NAMES, _ROW = 230, 20
_MOST_BARS = 24
_MOST_HISTOGRAMS = 8
_DECADES = 6  # Of a histogram's shares, so that one value in a million still shows.


def quantisation_charts(cost: Quantisation) -> Iterator[Element]:
    if cost.ranking:
        yield tag("div", _ranking(cost), _tradeoff(cost), class_="beside")
        drawn = [q for q in cost.ranking if q.histogram and len(q.range) == len(q.values) == 2]
        yield tag("div", *map(_histogram, drawn[:_MOST_HISTOGRAMS]), class_="beside")
        if rest := drawn[_MOST_HISTOGRAMS:]:
            yield tag("p", more(len(rest), "quantisation.ranking"), class_="quiet")


def _ranking(cost: Quantisation) -> Element:
    shown = cost.ranking[:_MOST_BARS]
    largest, parts = max(each.effect for each in shown) or 1.0, []
    for row, each in enumerate(shown):
        y, width = 6 + row * _ROW, max((_RIGHT - _NAMES - 30) * each.effect / largest, 1.0)
        hint, style = tag("title", each.name), "cell" if each.culprit else "bar"
        parts += [
            tag("text", shortened(each.name, 32), hint, x=_NAMES - 6, y=y + 11, class_="name end"),
            tag("rect", x=_NAMES, y=y, width=width, height=14, class_=style),
            tag("text", number(each.effect), x=_NAMES + width + 4, y=y + 11),
        ]
    title = "Effect on the outputs"
    caption = "The error with only that one quantised, on the worst samples. Culprits are coloured."
    if rest := len(cost.ranking) - len(shown):
        caption += f" These are the worst {len(shown)}, {more(rest, 'quantisation.ranking')}."
    return figure(title, svg(_WIDTH, 12 + len(shown) * _ROW, title, *parts), caption)


def _tradeoff(cost: Quantisation) -> Element | None:
    if len(cost.curve) < 2 or cost.quantisers < 1:
        return None
    top = max(*(point.error or 0.0 for point in cost.curve), cost.limit or 0.0) or 1.0

    def y(error: float | None) -> float:
        return _TOP if error is None else _BOTTOM - (_BOTTOM - _TOP - 8) * error / top

    places = [(_LEFT + (_RIGHT - _LEFT) * p.left / cost.quantisers, y(p.error)) for p in cost.curve]
    parts = [
        *_frame("0%", "100%", "quantisers left, the worst removed first"),
        tag("text", number(top), x=_LEFT - 6, y=y(top) + 4, class_="end"),
        tag("text", "0", x=_LEFT - 6, y=_BOTTOM, class_="end"),
        tag("polyline", points=" ".join(f"{a:.0f},{b:.0f}" for a, b in places), class_="curve"),
    ]
    if cost.limit is not None:
        level = y(cost.limit)
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=level, y2=level, class_="diagonal"))
        parts.append(tag("text", f"limit {cost.limit:g}", x=_LEFT + 4, y=level - 4))
    for point, (across, down) in zip(cost.curve, places, strict=True):
        hint = tag("title", f"{point.left} left: {size_of(point.error)}")
        parts.append(tag("circle", hint, cx=across, cy=down, r=3, class_="right"))
    title = "Error against the share left quantised"
    return figure(title, svg(_WIDTH, _HEIGHT, title, *parts), "Each dot was run on all samples.")


def _histogram(q: QuantiserInfo) -> Element:
    low, high = min(q.range[0], q.values[0]), max(q.range[1], q.values[1])

    def x(value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (value / 2 - low / 2) / (high / 2 - low / 2 or 1)

    start, end = map(x, q.range)
    parts = [tag("rect", x=start, y=_TOP, width=end - start, height=_BOTTOM - _TOP, class_="band")]
    first, width = x(q.values[0]), (x(q.values[1]) - x(q.values[0])) / len(q.histogram)
    for place, share in enumerate(q.histogram):
        if share > 0:
            height = max((_BOTTOM - _TOP) * (1 + math.log10(share) / _DECADES), 2.0)
            box = {"x": first + place * width, "y": _BOTTOM - height, "height": height}
            inside = start <= first + (place + 0.5) * width <= end
            parts.append(
                tag("rect", **box, width=max(width, 1), class_="bar" if inside else "cell")
            )
    axis = "value" if q.per == "tensor" else f"value, as a share of its {q.per}'s range"
    parts += _frame(number(low), number(high), axis)
    title = f"{shortened(q.name, 40)}: {q.cause}"
    caption = "Its values, counted on a log scale. The shaded band is the quantiser's range."
    return figure(title, svg(_WIDTH, _HEIGHT, title, *parts), caption)


def _frame(left: str, right: str, across: str) -> list[Element]:
    return [
        tag("rect", x=_LEFT, y=_TOP, width=_RIGHT - _LEFT, height=_BOTTOM - _TOP, class_="frame"),
        tag("text", left, x=_LEFT, y=_BOTTOM + 15),
        tag("text", right, x=_RIGHT, y=_BOTTOM + 15, class_="end"),
        tag("text", across, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 30, class_="middle"),
    ]
