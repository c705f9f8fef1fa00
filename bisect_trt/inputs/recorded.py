"""The names in a recording, and which of its values are the model's inputs and outputs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bisect_trt.errors import InputError
from bisect_trt.inputs.conform import Slot
from bisect_trt.inputs.files import Stored
from bisect_trt.numerics.rounding import is_float

INPUT, OUTPUT, MODULE = "input:", "output:", "module:"
_KEY = re.compile(r"(.*?)(?:#(\d+))?(?:\[(.*)\]|\((.*)\))?", re.DOTALL)
_MOST_CHOICES = 10_000


@dataclass(frozen=True)
class ModuleValue:
    """What a name such as `layers.0#2[1]` stands for: item 1 of the second call's result."""

    path: str
    call: int
    item: str
    argument: str  # If it was given to the module, as in `layers.0(mask)`.


def module_key(path: str, call: int, item: str = "", argument: str = "") -> str:
    key = MODULE + path
    if call > 1:
        key += f"#{call}"
    if item:
        key += f"[{item}]"
    if argument:
        key += f"({argument})"
    return key


def module_value(key: str) -> ModuleValue:
    found = _KEY.fullmatch(key.removeprefix(MODULE))
    assert found is not None  # Any text can be a path.
    return ModuleValue(found[1], int(found[2] or 1), found[3] or "", found[4] or "")


def is_recording(stored: Sequence[Stored], names: Sequence[str]) -> bool:
    """`names`: the model's own, which in a model from TensorFlow may well be `input:0`."""
    others = (tensor.name for tensor in stored if tensor.name not in names)
    return any(name.startswith((OUTPUT, MODULE)) for name in others)


def named_as_in_model(
    stored: Sequence[Stored], inputs: Sequence[Slot], outputs: Sequence[Slot]
) -> tuple[list[Stored], list[Stored]]:
    """The model's inputs and outputs under its own names, and all the other values."""
    names = _paired(stored, INPUT, inputs) | _paired(stored, OUTPUT, outputs)
    own = [
        replace(tensor, name=name, expected=tensor.name.startswith(OUTPUT))
        for tensor, name in names.items()
    ]
    return own, [tensor for tensor in stored if tensor not in names]


def _paired(stored: Sequence[Stored], prefix: str, slots: Sequence[Slot]) -> dict[Stored, str]:
    """By name, and else in order. An exporter drops what the traced code did not use."""
    given = {t.name.removeprefix(prefix): t for t in stored if t.name.startswith(prefix)}
    # A number is a position, though TorchScript also calls tensors by numbers.
    by_name = {given[s.name]: s.name for s in slots if s.name in given and not s.name.isdigit()}
    own_order = [by_name[tensor] for tensor in given.values() if tensor in by_name]
    if len(by_name) < len(slots) == len(given):  # Some were renamed, so a name may be another's.
        by_name = {}
    elif prefix == OUTPUT and own_order != list(by_name.values()):
        raise InputError(
            f"The module gives its outputs in the order {', '.join(own_order)}, but the export "
            f"calls them {', '.join(by_name.values())}. The names are probably swapped.",
            "Export again, with output_names in the module's own order.",
        )
    free = [slot for slot in slots if slot.name not in by_name.values()]
    left = [tensor for tensor in given.values() if tensor not in by_name]
    tests: list[Callable[[Stored, Slot], bool]] = [lambda *pair: True, _is_like, _fits]
    for suits in tests:
        choices = itertools.islice(itertools.combinations(left, len(free)), _MOST_CHOICES)
        suitable = [choice for choice in choices if all(map(suits, choice, free))]
        if len(suitable) == 1:
            return by_name | {t: slot.name for t, slot in zip(suitable[0], free, strict=True)}
    role = prefix.rstrip(":")
    raise InputError(
        f"The {role}s that {stored[0].path} recorded ({', '.join(given) or 'none'}) cannot be "
        f"paired with the model's ({', '.join(slot.name for slot in slots)}).",
        f"Export with {role}_names from the first list, or record the module that was exported.",
    )


def _is_like(tensor: Stored, slot: Slot) -> bool:
    same_rank = slot.dims is None or len(slot.dims) == tensor.array.ndim
    return same_rank and is_float(slot.dtype) == is_float(tensor.array.dtype)


def _fits(tensor: Stored, slot: Slot) -> bool:
    return _is_like(tensor, slot) and slot.accepts(tensor.array.shape)
