"""Says a thing once, where a run has recorded it for many tensors, inputs or faults."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from bisect_trt.report.text import listing, where

_PUNCTUATION = ".,:;()"
_PLAIN_WORD = re.compile(r"[A-Za-z]+(?:['-][A-Za-z]+)*|[A-Z]+\d+")  # The second as in FP16.
_FIGURE = re.compile(r"[-+\d.,e%x]+")
_IN_A_LIST = {"and", "more"}  # These come and go with the length of a list of names.
_MOST_NAMES = 6
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")


def said_once(messages: Iterable[str], key: str) -> list[str]:
    """Of messages that differ only in names and figures, the first stands for the others.

    `key` is where the JSON has them all.
    """
    groups: dict[tuple[str, ...], list[str]] = {}
    for message in messages:
        wording = (word for word in _words(message) if _PLAIN_WORD.fullmatch(word))
        groups.setdefault(tuple(w for w in wording if w not in _IN_A_LIST), []).append(message)
    return [line for group in groups.values() for line in _merged(group, key)]


def _merged(alike: list[str], key: str) -> list[str]:
    first, *others = alike
    names = [_other_name(first, other) for other in others]
    if others and all(names):
        rest = f", {where(key)}" if len(names) > _MOST_NAMES else ""
        return [f"{first} The same goes for {listing(names, _MOST_NAMES)}{rest}."]
    if len(others) > 1:
        return [f"{first} {len(others)} more like this are {where(key)}."]
    return alike


def _other_name(first: str, other: str) -> str:
    """The name that `other` has in place of one in `first`. Empty if they differ in more."""
    ours, theirs = _words(first), _words(other)
    if len(ours) != len(theirs):
        return ""
    changed = {word for own, word in zip(ours, theirs, strict=True) if word != own}
    if len(changed) != 1 or _FIGURE.fullmatch(min(changed)):
        return ""
    return min(changed)


def _words(message: str) -> list[str]:
    return [word.strip(_PUNCTUATION) for word in message.split()]


def next_steps(steps: Sequence[str]) -> list[str]:
    """The next step of each fault, less the closing sentences that an earlier one has too."""
    shown: list[str] = []
    said: set[str] = set()
    for position, step in enumerate(steps):
        if step and step in steps[:position]:
            shown.append(f"The same as for fault {steps.index(step) + 1}.")
            continue
        sentences = _SENTENCE_END.split(step)
        while len(sentences) > 1 and sentences[-1] in said:
            sentences.pop()
        said.update(sentences)
        shown.append(" ".join(sentences))
    return shown
