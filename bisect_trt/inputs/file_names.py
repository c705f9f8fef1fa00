"""Which input or output a file is for, going by its name or by its folder's."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bisect_trt.inputs.files import Stored


def bound_by_name(tensors: Sequence[Stored], names: Sequence[str]) -> list[Stored] | None:
    """Names the tensors whose files say what they are. The others are left to go in order.

    None if the files' names and their order disagree, and the names do not settle it.
    """
    titles = [
        [tensor.path.stem for tensor in tensors],
        [tensor.path.parent.name for tensor in tensors],
        [tensor.folder.name if tensor.folder else "" for tensor in tensors],
    ]
    claims = [_unshared([_name_in(title, names) for title in level]) for level in titles]
    if complete := next(filter(all, claims), None):
        return _named(tensors, complete)
    for level, claimed in zip(titles, claims, strict=True):
        # A series such as input_0, input_1 says an order, even if one of its names is the model's.
        is_series = len({re.sub(r"\d+", "", title) for title in level}) == 1
        if is_series or _in_order(claimed, names):
            continue
        pairs = zip(level, claimed, strict=True)
        exact = all(_pattern(claim).fullmatch(title) for title, claim in pairs if claim)
        return _named(tensors, claimed) if exact else None
    hinted = _unshared([_resembled(tensor.path.stem, names) for tensor in tensors])
    return list(tensors) if _in_order(hinted, names) else None


def gathered(
    samples: Sequence[list[Stored]], folder: Path, names: Sequence[str]
) -> list[list[Stored]]:
    """Makes one sample of the files in a folder whose paths differ only in a tensor's name.

    `names` may have the outputs too, whose files are then that sample's expected values.
    """
    lone = [sample[0] for sample in samples if len(sample) == 1]
    places = {tensor: _place(tensor, folder, names) for tensor in lone}
    if len({name for name, _ in places.values()} - {""}) < 2:
        return list(samples)
    groups: dict[object, list[Stored]] = {}
    for number, sample in enumerate(samples):
        name, rest = places.get(sample[0], ("", ""))
        if name:
            groups.setdefault(rest, []).append(replace(sample[0], name=name))
        else:
            groups[number] = sample
    return list(groups.values())


def _place(tensor: Stored, folder: Path, names: Sequence[str]) -> tuple[str, str]:
    """The name in the tensor's path, and the path without it."""
    parts = [*tensor.path.parent.relative_to(folder).parts, tensor.path.stem]
    for position in reversed(range(len(parts))):
        name = _name_in(parts[position], names)
        if name and tensor.name in ("", name):
            rest = _pattern(name).sub(" ", parts[position], count=1)
            parts[position] = " ".join(_words(rest))
            return name, "/".join(parts)
    own_name = tensor.name if tensor.name in names else ""
    return own_name, "/".join(parts[:-1])


def _name_in(title: str, names: Sequence[str]) -> str:
    """The one name that the title is or holds. `input_ids` does not also count as `input`."""
    if title in names:
        return title
    found = [name for name in names if re.search("[^\\W\\d_]", name) and _holds(title, name)]
    longest = [n for n in found if not any(n != other and _holds(other, n) for other in found)]
    return longest[0] if len(longest) == 1 else ""


def _holds(title: str, name: str) -> bool:
    return bool(_pattern(name).search(title))


def _pattern(name: str) -> re.Pattern[str]:
    """The name as a file may spell it: in any case, with any separators, and then a number.

    A file's name cannot hold the `:` or `/` of a tensor's, and often lacks TensorFlow's `:0`.
    """
    words = _words(name.removesuffix(":0"))
    spelling = r"[\W_]*".join(map(re.escape, words))
    number = "" if spelling[-1:].isdigit() else r"\d*"
    return re.compile(rf"(?<![^\W_]){spelling}(?={number}(?![^\W_]))", re.IGNORECASE)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def _resembled(title: str, names: Sequence[str]) -> str:
    """The one name that shares the most words with the title, as `attention_mask` with `masks`."""

    def stems(text: str) -> set[str]:
        return {word.rstrip("0123456789").removesuffix("s") for word in _words(text)} - {""}

    shared = {name: len(stems(title) & stems(name)) for name in names}
    best = [name for name in names if shared[name] == max(shared.values())]
    return best[0] if len(best) == 1 and shared[best[0]] else ""


def _in_order(claims: Sequence[str], names: Sequence[str]) -> bool:
    return all(claim in ("", name) for claim, name in zip(claims, names, strict=False))


def _unshared(claims: list[str]) -> list[str]:
    counts = Counter(claims)
    return [claim if counts[claim] == 1 else "" for claim in claims]


def _named(tensors: Sequence[Stored], names: Sequence[str]) -> list[Stored]:
    return [replace(tensor, name=name) for tensor, name in zip(tensors, names, strict=True)]
