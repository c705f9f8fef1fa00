"""Exporters name nodes by their whole path. Where many share a start, it is told only once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

_MARK = "..."
_SHORTEST = 10  # Anything less saves too little to be worth a legend.
_LONGEST = 400


@dataclass(frozen=True)
class Prefix:
    text: str = ""  # With the separator that ends it.

    @classmethod
    def of(cls, names: Iterable[str]) -> Prefix:
        """The one that saves the most. A few names may lack it."""
        starts = Counter(
            name[: end.end()]
            for name in dict.fromkeys(names)
            for end in re.finditer(r"[/.:_](?=.)", name[:_LONGEST])
            if end.start() >= _SHORTEST
        )
        # A whole module reads better than half of a name, so slashes go first.
        shared = [start for start, count in starts.items() if count > 1]
        return cls(max(shared, key=lambda s: (s[-1] == "/", len(s) * starts[s]), default=""))

    def short(self, name: str) -> str:
        fits = self.text and name.startswith(self.text)
        return _MARK + name[len(self.text) - 1 :] if fits else name

    def within(self, sentence: str) -> str:
        return " ".join(map(self.short, sentence.split(" ")))

    @property
    def legend(self) -> list[str]:
        return [f"{_MARK} is {self.text[:-1]}"] * bool(self.text)
