"""What is said of a whole run: its summary, what it covers, and what a caller must do."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from bisect_trt.diagnose.explain.describe import listing, show_feeds
from bisect_trt.diagnose.explain.finding import shape_result
from bisect_trt.diagnose.fault import ShapeDependence
from bisect_trt.diagnose.reproduce.closer_look import CloserLook, reach_of_outputs
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.experiment import EngineInfo, Status
from bisect_trt.findings import Finding, Measurement, Reach, finite_or_none
from bisect_trt.inputs.conform import Slot, show_shape
from bisect_trt.inputs.interface import interface_of

NOT_ENDED = "The run has not ended."


def agree(engines: Sequence[EngineInfo]) -> str:
    titles = " and ".join(engine.title for engine in engines)
    return f"{titles} agree{'s' * (len(engines) == 1)} with the reference."


def only_built(engine: EngineInfo) -> tuple[str, str]:
    built = f"{engine.title} parses and builds the model, but cannot compare results"
    return f"{built}: {engine.cannot_run}.", "Run the same command on a machine with an NVIDIA GPU."


def of_findings(found: Sequence[Finding]) -> str:
    proven = sum(finding.proven for finding in found)
    count = "all" if proven == len(found) else f"{proven} of them"
    return f"Found {len(found)} separate faults, {count} proven." if found[1:] else found[0].summary


def more_to_find(reason: str, next_step: str) -> str:
    return f"{reason} There may be more to find. {next_step}".strip()


def no_node(outputs: Sequence[Measurement], reason: str, shapes: ShapeDependence | None) -> str:
    wrong = [m.tensor for m in outputs if m.state not in ("right", "unjudged")]
    lead = f"The output {wrong[0]} is wrong, but no node is named. " if wrong else ""
    return f"{lead}{reason} {shape_result(shapes).summary if shapes else ''}".strip()


def covers(seen: Sequence[Reproduction]) -> tuple[str, ...]:
    return tuple(
        "; ".join((f"{s.label} ({show_feeds(s.feeds)})", *_how_filled(each)))
        for each, s in ((each, each.setup.sample) for each in seen)
        if each.observation.outcome.status is Status.RAN
    )


def reach(seen: Sequence[Reproduction], looks: Sequence[CloserLook]) -> Reach:
    outputs = min(map(reach_of_outputs, seen), default=math.inf)
    ends = next((look.stretches.ends for look in looks if look.stretches), {})
    # A decision on the engine's own values is exact, but for near ties.
    each = [0.0 if c.right and c.reach == math.inf else c.reach for c in ends.values()]
    each = sorted(value for value in each if value)
    error = min(outputs, each[len(each) // 2] if each else math.inf)
    worst = min(outputs, each[-1] if each else math.inf)
    runs = sum(one.runs for one in seen)
    return Reach(
        finite_or_none(error),
        finite_or_none(worst),
        finite_or_none(outputs),
        len(ends),
        runs,
        seen[0].acceptable is not None,
    )


def checklist(seen: Reproduction) -> tuple[str, ...]:
    """With the engine's own types, which a caller has to follow."""
    interface, types = interface_of(seen.trial.graph), seen.observation.outcome.types

    def dtype(slot: Slot) -> str:
        taken = types.get(slot.name, slot.dtype.name)
        return taken if taken == slot.dtype.name else f"{taken} (not the model's {slot.dtype})"

    items = []
    for slot in interface.inputs:
        dynamic = slot.dims is None or any(isinstance(size, str) for size in slot.dims)
        shape = show_shape(slot.dims) + ", and call set_input_shape before every run" * dynamic
        items.append(f"Feed '{slot.name}' as contiguous {dtype(slot)}, {shape}.")
    items += [f"Read '{slot.name}' as {dtype(slot)}, by name." for slot in interface.outputs]
    if len(seen.model.problem.profiles) > 1:
        items.append("Select the profile that holds your shape before you set the shape.")
    return tuple(items)


def _how_filled(seen: Reproduction) -> list[str]:
    """A long shape says little if the integers in it stayed small, so their ranges are told."""
    if seen.setup.origin is None:
        return []
    origin, feeds, counts = seen.model.origin.feeds, seen.setup.sample.feeds, seen.model.counts
    grown = [n for n in feeds if any(map(operator.gt, feeds[n].shape, origin[n].shape))]
    plain = [name for name in grown if feeds[name].dtype.kind not in "iu"]
    parts = [
        f"{listing(names, 3)} {how}"
        for how, empty in (("repeated", False), ("filled by us", True))
        if (names := [name for name in plain if empty == (not origin[name].size)])
    ]
    for name, value in feeds.items():
        if value.dtype.kind in "iu" and value.size:
            low, high = int(value.min()), int(value.max())
            reach = f"{low} to {high}" if low < high else str(low)
            if name in counts and np.array_equal(value, counts[name].at(feeds)):
                parts.append(f"{name} counted, {reach}")
            elif grown:
                parts.append(f"{name} {'only repeated,' if name in grown else 'left at'} {reach}")
    return parts
