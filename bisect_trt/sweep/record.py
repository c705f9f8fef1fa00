"""A sweep's results, and their JSON form."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bisect_trt.core import findings
from bisect_trt.core.findings import Finding, Findings
from bisect_trt.errors import InputError
from bisect_trt.sweep.plan import Row
from bisect_trt.system.destinations import write_whole
from bisect_trt.system.limits import MAX_JSON_BYTES

SWEEP_VERSION = 1
Change = Literal["", "new", "fixed", "unchanged", "changed", "unknown", "added"]
FailOn = Literal["any", "new"]


@dataclass(frozen=True)
class Entry:
    row: Row
    verdict: Literal["agree", "diverge", "fails", "inconclusive", "error"]
    summary: str
    patterns: tuple[str, ...] = ()
    change: Change = ""  # Against the earlier sweep, if one was given.
    stamp: str = ""  # Of all that the result depends on. Empty if it should be run again.
    findings: Findings | None = None

    @property
    def faulty(self) -> bool:
        return self.verdict in ("diverge", "fails")

    @property
    def label(self) -> str:
        """The verdict as a report gives it."""
        return self.findings.label if self.findings else self.verdict

    @property
    def passed(self) -> bool:
        return self.label in ("agree", "builds")


@dataclass(frozen=True)
class Group:
    pattern: str
    rows: tuple[int, ...]  # Places in `entries`.


@dataclass(frozen=True)
class Sweep:
    sweep_version: int
    complete: bool
    entries: tuple[Entry, ...]
    groups: tuple[Group, ...] = ()
    fail_on: FailOn = "any"
    missing: tuple[Row, ...] = ()  # Those of the earlier sweep that this one does not have.


def entry_of(row: Row, found: Findings, stamp: str) -> Entry:
    patterns = tuple(dict.fromkeys(map(pattern_of, found.findings)))
    if not found.complete:
        stamp = ""  # So that it is run again.
    return Entry(row, found.verdict, found.summary, patterns, stamp=stamp, findings=found)


def pattern_of(finding: Finding) -> str:
    """What two models' faults have in common if they are one bug: no names, and no sizes."""
    operators = [node.op_type for node in finding.nodes if not node.supporting]
    if finding.kind == "precision" or len(set(operators)) == 1:
        operators = sorted(set(operators))  # The same fault in many places.
    kind = finding.cause or ("wrong" if operators else finding.kind)
    return ": ".join(filter(None, (kind, " > ".join(operators))))


def assemble(entries: Iterable[Entry], *, complete: bool) -> Sweep:
    listed = tuple(entries)
    sharing = defaultdict(list)
    for place, entry in enumerate(listed):
        for pattern in entry.patterns:
            sharing[pattern].append(place)
    groups = (Group(pattern, tuple(rows)) for pattern, rows in sharing.items())
    return Sweep(SWEEP_VERSION, complete, listed, tuple(sorted(groups, key=lambda g: -len(g.rows))))


def save(sweep: Sweep, path: Path) -> None:
    write_whole(path, json.dumps(dataclasses.asdict(sweep), allow_nan=False).encode())


def load(path: Path, content: bytes | None = None) -> Sweep:
    """`content` is the file's, if it has been read already."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError("it is over 1 GiB")
        document = json.loads(path.read_bytes() if content is None else content)
        version = document.get("sweep_version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > SWEEP_VERSION:
            raise InputError(f"{path} was written by a newer release.", "Upgrade bisect-trt.")
        sweep: Sweep = findings.decode(Sweep, document, "the file")
        if any(not 0 <= row < len(sweep.entries) for group in sweep.groups for row in group.rows):
            raise ValueError("a group has a row that is not there")
        return _migrated(sweep)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a sweep's file: {error}.", "Give another name.") from error


def _migrated(sweep: Sweep) -> Sweep:
    """Earlier releases saved --via and --trtexec whole, and what is loaded may be written again."""
    entries = []
    for entry in sweep.entries:
        found = findings.migrated(entry.findings) if entry.findings else None
        entries.append(dataclasses.replace(entry, row=entry.row.as_saved(), findings=found))
    missing = tuple(row.as_saved() for row in sweep.missing)
    return dataclasses.replace(sweep, entries=tuple(entries), missing=missing)
