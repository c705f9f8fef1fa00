"""Reads shape flags as trtexec, Polygraphy and ONNX Runtime write them, and makes profiles."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bisect_trt.core.experiment import Shape
from bisect_trt.errors import InputError

# A name may hold colons (`input:0`) and commas, so the shape is what ends an entry.
_ENTRY = re.compile(
    r"""[\s,;]*(?P<name>'[^']+'|"[^"]+"|.+?):\s*
    (?P<shape>\[[\d,\s]*\]|\d+(?:[xX]\d+)*|scalar)(?=[\s,;]|$)[\s,;]*""",
    re.VERBOSE,
)
Bounds = tuple[Shape, Shape, Shape]


@dataclass(frozen=True)
class ShapeFlags:
    """Each flag's values in order: the n-th of each belongs to the n-th profile."""

    min: Sequence[str] = ()
    opt: Sequence[str] = ()
    max: Sequence[str] = ()


def parse_shapes(text: str, names: Sequence[str]) -> list[dict[str, Shape]]:
    """One dict a profile: ONNX Runtime writes a second profile by naming an input again."""
    profiles: list[dict[str, Shape]] = [{}]
    position = 0
    while position < len(text) or position == 0:  # Empty text is an error too.
        entry = _ENTRY.match(text, position)
        if entry is None:
            raise InputError(
                f"Cannot read the shapes '{text}'.",
                "Write NAME:1x3x224x224 or NAME:[1,3,224,224], with commas between inputs.",
            )
        position = entry.end()
        written = entry["name"].strip("'\"")
        pattern = ".*".join(map(re.escape, written.split("*")))
        matching = [written] if written in names else [n for n in names if re.fullmatch(pattern, n)]
        if not matching:
            raise InputError(
                f"The shapes '{text}' name '{written}', which is not an input of the model.",
                f"Its inputs are: {', '.join(names)}.",
            )
        shape = tuple(int(size) for size in re.findall(r"\d+", entry["shape"]))
        for name in matching:
            if all(name in profile for profile in profiles):
                profiles.append({})
            next(profile for profile in profiles if name not in profile)[name] = shape
    return profiles


def read_profiles(flags: ShapeFlags, names: Sequence[str]) -> list[dict[str, Bounds]]:
    """A bound that is left out equals its neighbour, as in Polygraphy."""
    lows, bests, highs = (
        parse_shapes(",".join(texts), names) if texts else []
        for texts in (flags.min, flags.opt, flags.max)
    )
    counts = {len(bound) for bound in (lows, bests, highs) if bound}
    if len(counts) > 1:
        raise InputError(
            "The min, opt and max shapes describe different numbers of profiles.",
            "Give each of them once for every profile.",
        )
    profiles = []
    for position in range(max(counts, default=0)):
        given = [bound[position] if bound else {} for bound in (lows, bests, highs)]
        named = [name for name in names if any(name in bound for bound in given)]
        profiles.append({name: _bounds(name, given) for name in named})
    return profiles


def _bounds(name: str, given: Sequence[Mapping[str, Shape]]) -> Bounds:
    low, best, high = (bound.get(name) for bound in given)
    best = next(shape for shape in (best, high, low) if shape is not None)
    low, high = best if low is None else low, best if high is None else high
    ordered = len(low) == len(best) == len(high) and all(
        a <= b <= c for a, b, c in zip(low, best, high, strict=True)
    )
    if not ordered:
        raise InputError(
            f"The shapes of '{name}' are not in order: min {list(low)}, opt {list(best)}, "
            f"max {list(high)}.",
            "They need one rank, and min <= opt <= max in every dimension.",
        )
    return low, best, high
