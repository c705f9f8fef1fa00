"""Builds the page as a tree, so that text from a model can never become markup."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from bisect_trt.report.text import printable

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """`class_` stands for `class`, and `aria_label` for `aria-label`."""
    element = Element(name)
    for key, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{value:.5g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def svg(width: float, height: float, label: str, *children: Child) -> Element:
    box = f"0 0 {width:.0f} {height:.0f}"
    return tag("svg", *children, viewBox=box, width=width, role="img", aria_label=label)


def figure(title: str, picture: Element, caption: str = "") -> Element:
    return tag("figure", tag("h3", title), picture, tag("figcaption", caption) if caption else None)


def table(header: Iterable[str], rows: Iterable[Iterable[Child]]) -> Element:
    head = tag("tr", *(tag("th", title) for title in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), class_="scroll")


def shortened(name: str, most: int) -> str:
    """Exporters put what tells names apart at the end."""
    return name if len(name) <= most else "…" + name[1 - most :]
