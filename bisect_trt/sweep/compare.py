"""How each row has changed since an earlier sweep."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from bisect_trt.sweep.record import Change, Entry


def compared(entries: Sequence[Entry], earlier: Sequence[Entry]) -> list[Entry]:
    """A new TensorRT often has an interpreter of its own, so that only breaks ties."""
    before: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in earlier:
        before[entry.row.model, entry.row.setting()].append(entry)

    def change_of(entry: Entry) -> Change:
        row, alike = entry.row, before[entry.row.model, entry.row.setting()]
        if not alike:
            return "added"
        old = max(
            reversed(alike), key=lambda e: (e.row.flags == row.flags, e.row.python == row.python)
        )
        if not (entry.faulty or entry.verdict == "agree"):
            return "unknown"
        if entry.faulty != old.faulty:
            return "new" if entry.faulty else "fixed"
        if set(entry.patterns) - set(old.patterns):
            return "new"
        same = (entry.verdict, set(entry.patterns)) == (old.verdict, set(old.patterns))
        return "unchanged" if same else "changed"

    return [dataclasses.replace(entry, change=change_of(entry)) for entry in entries]
