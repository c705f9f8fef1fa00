"""Starts from a reproducer with nothing of the user's, and puts back only what proves needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from bisect_trt.bundle.bare import bare
from bisect_trt.bundle.items import MOST_SMALL_ELEMENTS, Disclosure, Item, items_of, keeping
from bisect_trt.bundle.reproducer import Gate, Reproducer
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.errors import InputError
from bisect_trt.graph.types import fixed_shape, infer_types
from bisect_trt.graph.weights import all_tensors

Choice = dict[Hashable, Disclosure]


def anonymize(reproducer: Reproducer, gate: Gate) -> tuple[Reproducer, list[str]]:
    """Also returns what of the user's remains, item by item."""
    model, names = bare(reproducer.model)
    reproducer = replace(reproducer.renamed(lambda name: names.get(name, name)), model=model)
    items, shapes = items_of(reproducer), _shapes(reproducer)
    least = _needed_by_shapes(reproducer, items)
    # With no failure to keep, as for an export fault, the model need only run.
    fails = gate(reproducer) is not None

    def holds(choice: Choice) -> bool:
        candidate = keeping(reproducer, choice)
        if _shapes(candidate) != shapes:
            return False
        try:
            return gate(candidate) is not None if fails else gate.runs(candidate)
        except InputError:  # A stand-in has made the model invalid.
            return False

    choice = least
    if fails or gate.runs(reproducer):
        choice = _fewest_whole(least, [key for key in items if least[key] < Disclosure.ALL], holds)
        needed = [key for key in items if choice[key] > least[key]]
        choice = _fewest_whole(
            {**choice, **dict.fromkeys(needed, Disclosure.OUTLINE)}, needed, holds
        )

    remains = ["ONNX's own operators, how they are wired, and their tensors' shapes and types."]
    for key, item in items.items():
        why = "the failure needs" if fails else "running the model needs"
        if choice[key] == least[key]:
            why = "the shapes and types need"
        if choice[key] is Disclosure.ALL:
            remains.append(f"Your own values in {item.place} ({item.shown}): {why} them.")
        elif choice[key] is Disclosure.OUTLINE:
            remains.append(f"A stand-in of the same sign and order for {item.place}: {why} one.")
    return keeping(reproducer, choice), remains


def _fewest_whole(
    start: Choice, keys: Sequence[Hashable], holds: Callable[[Choice], bool]
) -> Choice:
    """Keeps as few of these items whole as it can. With all of them whole, it is known to hold."""

    def with_whole(whole: Sequence[Hashable]) -> Choice:
        return {**start, **dict.fromkeys(whole, Disclosure.ALL)}

    if not keys or holds(start):
        return start
    return with_whole(minimal_subset(keys, lambda whole: holds(with_whole(whole))))


def _needed_by_shapes(reproducer: Reproducer, items: Mapping[Hashable, Item]) -> Choice:
    """The least of each item that leaves every shape and type as it is. That takes no build."""
    light = replace(reproducer, model=reproducer.copy())
    for tensor in all_tensors(light.model.graph):
        if math.prod(tensor.dims) > MOST_SMALL_ELEMENTS:
            tensor.ClearField("raw_data")
    shapes, whole = _shapes(light), dict.fromkeys(items, Disclosure.ALL)
    least = dict.fromkeys(items, Disclosure.NOTHING)
    for key in (key for key, item in items.items() if item.may_set_sizes):
        while (
            least[key] < Disclosure.ALL
            and _shapes(keeping(light, {**whole, key: least[key]})) != shapes
        ):
            least[key] = Disclosure(least[key] + 1)
    for profile in reproducer.profiles:  # An input that holds a shape must lie in its profile.
        least.update(
            {("input", name): Disclosure.ALL for name, span in profile.items() if span.values}
        )
    return least


def _shapes(reproducer: Reproducer) -> dict[str, object]:
    model, fed = reproducer.model, {name: value.shape for name, value in reproducer.feeds.items()}
    types = infer_types(model, model.graph.node, fed)
    return {name: (each.tensor_type.elem_type, fixed_shape(each)) for name, each in types.items()}
