"""What each row counts as. The exit status, JUnit and the reports all go by this."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from bisect_trt.report.text import counted
from bisect_trt.sweep.record import Entry, Sweep

Standing = Literal["passes", "known", "fails", "unchecked"]


def standing(entry: Entry, sweep: Sweep) -> Standing:
    if not entry.faulty:
        return "passes" if entry.passed else "unchecked"
    if sweep.fail_on == "any" or entry.change not in ("unchanged", "changed"):
        return "fails"
    # A search that was cut short may have stopped before a new fault.
    return "known" if entry.findings and entry.findings.complete else "unchecked"


def exit_status(sweep: Sweep) -> int:
    found = {standing(entry, sweep) for entry in sweep.entries}
    if "fails" in found:
        return 1
    return 0 if sweep.complete and found and "unchecked" not in found else 3


def summary(sweep: Sweep) -> str:
    """Why it has that exit status."""
    count = Counter(standing(entry, sweep) for entry in sweep.entries)
    total, only_new = counted(len(sweep.entries), "row"), sweep.fail_on == "new"
    fault = "new fault" if only_new else "fault"
    if failing := count["fails"]:
        said = [f"{failing} of {total} {'has' if failing == 1 else 'have'} a {fault}."]
    else:
        said = [f"No {fault} was found in {total}."]
    if count["known"]:
        said.append(f"Known faults remain in {counted(count['known'], 'row')}.")
    if count["unchecked"]:
        said.append(f"{counted(count['unchecked'], 'row')} could not be checked in full.")
    if built := sum(entry.row.build_only for entry in sweep.entries):
        where = "" if built == len(sweep.entries) else f" in {counted(built, 'row')}"
        said.append(f"Only the build was checked{where}: no values were compared.")
    return " ".join(said)
