"""How each row has changed since an earlier sweep."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from bisect_trt.core.experiment import Status
from bisect_trt.core.findings import Finding
from bisect_trt.sweep.plan import BUILD_ONLY, Row
from bisect_trt.sweep.record import Change, Entry, pattern_of

_OF_A_BUILD = (Status.PARSE_ERROR.value, Status.BUILD_ERROR.value)


def compared(entries: Sequence[Entry], earlier: Sequence[Entry]) -> list[Entry]:
    """Rows match by model and setting. A new TensorRT may well have another interpreter."""
    before: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in earlier:
        before[_key(entry.row)].append(entry)

    def change_of(entry: Entry) -> Change:
        row, alike = entry.row, before[_key(entry.row)]
        if not alike:
            return "added"
        return _change(max(reversed(alike), key=lambda old: _likeness(old.row, row)), entry)

    return [dataclasses.replace(entry, change=change_of(entry)) for entry in entries]


def missing(rows: Sequence[Row], earlier: Sequence[Entry]) -> tuple[Row, ...]:
    planned = set(map(_key, rows))
    return tuple({_key(e.row): e.row for e in earlier if _key(e.row) not in planned}.values())


def _key(row: Row) -> tuple[str, str]:
    return row.model, row.setting()


def _likeness(old: Row, row: Row) -> tuple[bool, ...]:
    flags = [[flag for flag in each.flags if flag != BUILD_ONLY] for each in (old, row)]
    return flags[0] == flags[1], old.build_only == row.build_only, old.python == row.python


def _change(old: Entry, now: Entry) -> Change:
    if now.faulty:
        if not old.faulty or set(now.patterns) - set(old.patterns) or _has_spread(old, now):
            return "new"
    elif not now.passed:
        return "unknown"
    elif now.row.build_only and not (old.row.build_only or _did_not_build(old)):
        return "unknown"  # A build says nothing of what the earlier run saw.
    elif old.faulty:
        return "fixed"
    same = [(each.label, set(each.patterns), _nodes(each)) for each in (old, now)]
    return "unchanged" if same[0] == same[1] else "changed"


def _has_spread(old: Entry, now: Entry) -> bool:
    """Whether more nodes are blamed. Another export may rename them, so then they are counted."""
    if old.findings is None or now.findings is None:
        return False
    same_file = old.findings.model.get("sha256") == now.findings.model.get("sha256")
    before = _nodes(old)
    return any(
        not names <= before[pattern] if same_file else len(names) > len(before[pattern])
        for pattern, names in _nodes(now).items()
    )


def _nodes(entry: Entry) -> dict[str, set[tuple[str, ...]]]:
    """The nodes that are blamed, by the pattern of their fault."""
    nodes: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for finding in _findings(entry):
        blamed = (node for node in finding.nodes if not node.supporting)
        nodes[pattern_of(finding)].update((*node.inside, node.name) for node in blamed)
    return nodes


def _did_not_build(entry: Entry) -> bool:
    found = _findings(entry)
    return bool(found) and all(finding.cause in _OF_A_BUILD for finding in found)


def _findings(entry: Entry) -> tuple[Finding, ...]:
    return entry.findings.findings if entry.findings else ()
