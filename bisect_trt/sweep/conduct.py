"""Runs a plan's rows, and saves as it goes, so that the same command takes up where it stopped."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from bisect_trt.core import findings
from bisect_trt.core.findings import Findings
from bisect_trt.sweep import record
from bisect_trt.sweep.compare import compared, missing
from bisect_trt.sweep.job import RowJob, RowResult
from bisect_trt.sweep.plan import Plan, Row
from bisect_trt.sweep.record import Entry, FailOn, Sweep
from bisect_trt.system.destinations import holds_something, is_stream

Executor = Callable[[Sequence[RowJob]], Generator[tuple[RowJob, RowResult], None, None]]
_RUNNING_PER_SAVING = 20  # A large file is saved less often, so that saving stays a small share.


def conduct(
    plan: Plan,
    execute: Executor,
    path: Path,
    earlier: Sweep | None,
    tell: Callable[[Entry], None],
    fail_on: FailOn = "any",
) -> Sweep:
    stored = record.load(path) if holds_something(path) else None
    by_saved_row = {entry.row: entry for entry in stored.entries} if stored else {}
    kept = {row: by_saved_row[saved] for row, saved in plan.saved.items() if saved in by_saved_row}
    finished: dict[Row, Entry] = {}
    gone = missing(plan.rows, earlier.entries) if earlier else ()

    def so_far(standing: dict[Row, Entry]) -> Sweep:
        entries = [
            dataclasses.replace(standing[row], change="") for row in plan.rows if row in standing
        ]
        entries = compared(entries, earlier.entries) if earlier else entries
        sweep = record.assemble(entries, complete=len(finished) == len(plan.rows))
        return dataclasses.replace(sweep, fail_on=fail_on, missing=gone)

    def save() -> float:
        """Returns when the next save is due."""
        nonlocal stored
        start, standing = time.monotonic(), {**kept, **finished}
        if stored and _would_lose(stored, standing):
            record.save(stored, _free_name_beside(path))
            stored = None
        record.save(so_far(standing), path)
        return time.monotonic() + _RUNNING_PER_SAVING * (time.monotonic() - start)

    jobs = [RowJob(plan.folder, row, kept[row].stamp if row in kept else "") for row in plan.rows]
    due = math.inf if is_stream(path) else 0.0  # A stream takes one document, at the end.
    try:
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(execute(jobs)) as results:
            for job, done in results:
                saved = plan.saved[job.row]
                finished[job.row] = kept[job.row] if done.unchanged else _entry(saved, done)
                if time.monotonic() >= due:
                    due = save()
                tell(finished[job.row])
    finally:
        if finished or is_stream(path):
            save()
    return so_far(finished)


def _entry(row: Row, done: RowResult) -> Entry:
    if done.error:
        return Entry(row, "error", done.error)
    return record.entry_of(
        row, findings.decode(Findings, json.loads(done.findings), ""), done.stamp
    )


def _would_lose(stored: Sweep, standing: dict[Row, Entry]) -> bool:
    """Whether a settled result is about to go: one that may be the baseline for a comparison."""
    staying = {(entry.row, entry.stamp) for entry in standing.values()}
    return any(entry.stamp and (entry.row, entry.stamp) not in staying for entry in stored.entries)


def _free_name_beside(path: Path) -> Path:
    count = 1
    while os.path.lexists(name := path.with_name(f"{path.stem}.earlier-{count}{path.suffix}")):
        count += 1
    return name
