"""The lines about FP16 and BF16 that the terminal and the HTML page share."""

from __future__ import annotations

from collections import defaultdict

from bisect_trt.core.findings import Conversion, Fix, Headroom, NodeGroup
from bisect_trt.report.text import counted, error_of, listing, number, size_of, worst_first

_MOST_MODULES = 3
_REASONS = {
    "range": "for values that come near overflow",
    "guard": "for an epsilon or a bound that 16 bits would lose",
    "mask": "for a mask's large fill value",
    "position": "for ids, positions and angles",
    "scores": "for large scores before a Softmax",
    "speed": "for speed, as an activation is faster in one type",
    "limit": "for your limit on the error",
    "fault": "for the outputs to agree",
    "remedy": "for a rewrite or a plugin's definition",
}


def conversion_rows(conversion: Conversion, said: str = "") -> list[tuple[str, list[str]]]:
    errors = [f"{each.tensor}: {error_of(each)}" for each in worst_first(conversion.outputs)]
    rows = {
        "16 bits": [] if conversion.summary == said else [conversion.summary],
        "Error": errors if len(errors) > 1 else [],
        "Range": headroom_lines(conversion.headroom),
    }
    return [(label, lines) for label, lines in rows.items() if lines]


def headroom_lines(room: Headroom | None) -> list[str]:
    if room is None or room.dtype == "BF16":  # Its range is that of FP32.
        return []
    share = f"{number(100 * room.share)}%" if room.share >= 0.001 else "under 0.1%"
    share += f" of {room.dtype}'s limit"
    return [f"now nearest to overflow is {room.tensor}, at {number(room.peak)}: {share}"]


def kept_lines(fix: Fix, total: str) -> list[str]:
    """A line for each reason, which names the modules with the most nodes."""
    if not fix.float32_nodes:
        return []
    by_reason: dict[tuple[str, str], list[NodeGroup]] = defaultdict(list)
    for group in sorted(fix.float32_groups, key=lambda group: -len(group.nodes)):
        by_reason[group.reason, group.how].append(group)
    lines = [f"{len(fix.float32_nodes)} of {total} node{'' if total == '1' else 's'} kept in FP32"]
    for (reason, how), groups in by_reason.items():
        names = [name for group in groups for name in group.nodes]
        products = counted(len(names), "product")
        what = counted(len(names), "node")
        if how == "sums":
            what = f"the sums of {products}"
        elif how == "scaled":
            what = f"{products} scaled down"
        modules = [f"{group.module} ({len(group.nodes)})" for group in groups if group.module]
        where = listing(modules or names, _MOST_MODULES)
        lines.append(f"{what} {_REASONS.get(reason, reason)}: {where}")
    return lines


def error_lines(fix: Fix) -> list[str]:
    """Against the FP32 original, of a model that `fix` converted."""
    plain = {each.tensor: each for each in fix.before}
    lines = []
    for each in worst_first(fix.after):
        line = f"{each.tensor}: {error_of(each)} from the FP32 original"
        if fix.simulated:
            line += ", simulated"
        before = plain.get(each.tensor)
        if before and (before.error is None or before.error > (each.error or 0)):
            line += f" (plain conversion: {error_of(before)})"
        lines.append(line)
    if fix.varied and fix.varied.error > max((each.error or 0 for each in fix.after), default=0):
        searched = f"a search of {counted(fix.varied.inputs, 'input')} like yours"
        lines.append(f"{number(fix.varied.error)} on the worst that {searched} found")
    return lines


def limit_lines(conversion: Conversion | None) -> list[str]:
    if conversion is None:
        return []
    if not conversion.chosen_on:
        return [conversion.summary]
    chosen = how_chosen(conversion.chosen_on, conversion.held_out, conversion.held_out_error)
    return [conversion.summary, chosen]


def how_chosen(chosen_on: int, held_out: int, held_out_error: float | None) -> str:
    """Tells whether a fix was judged on samples that had no part in choosing it."""
    chosen = f"The changes were chosen on {counted(chosen_on, 'sample')}"
    if not held_out:
        return f"{chosen}, with none held out to test them."
    unseen = f"the error is {size_of(held_out_error)} on the {held_out} held out"
    return f"{chosen}. On the reference, {unseen}."


def speed_line(fix: Fix) -> str:
    """Of a model that `fix` converted."""
    if not fix.latency_after:
        return ""
    line = _milliseconds(fix.latency_after)
    if wide := fix.latency_float32:
        times = f"{wide / fix.latency_after:.2f} times the speed"
        line += f", {times} of the FP32 original ({_milliseconds(wide)})"
    if fix.latency_before:
        line += f"; a plain conversion takes {_milliseconds(fix.latency_before)}"
    return line


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms"
