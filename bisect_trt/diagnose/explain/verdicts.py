"""What is said of a whole run: its summary, what it covers, and its reach."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from bisect_trt.diagnose.explain.describe import family, listing
from bisect_trt.diagnose.explain.finding import shape_result
from bisect_trt.diagnose.explain.sizes import show_feeds
from bisect_trt.diagnose.fault import ShapeDependence
from bisect_trt.diagnose.reproduce.closer_look import CloserLook, reach_of_outputs
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.experiment import EngineInfo, Status
from bisect_trt.findings import Covered, Finding, Measurement, Reach, finite_or_none
from bisect_trt.inputs.conform import show_shape
from bisect_trt.report.text import named

NOT_ENDED = "The run has not ended."


def agree(engines: Sequence[EngineInfo]) -> str:
    titles = " and ".join(engine.title for engine in engines)
    return f"{titles} agree{'s' * (len(engines) == 1)} with the reference."


def only_built(engine: EngineInfo) -> tuple[str, str]:
    built = f"{engine.title} parses and builds the model, but cannot compare results"
    step = "Run the same command on a machine with an NVIDIA GPU."
    return f"{built}: {engine.cannot_run}.", f"{step} To pass on a build alone, add --build-only."


def of_findings(found: Sequence[Finding]) -> str:
    proven = sum(finding.proven for finding in found)
    every = "both" if proven == 2 else "all"
    count = every if proven == len(found) else f"{proven or 'none'} of them"
    return f"Found {len(found)} separate faults, {count} proven." if found[1:] else found[0].summary


def more_to_find(reason: str, next_step: str) -> str:
    return f"{reason} There may be more to find. {next_step}".strip()


def no_node(outputs: Sequence[Measurement], reason: str, shapes: ShapeDependence | None) -> str:
    wrong = [m.tensor for m in outputs if m.state not in ("right", "unjudged")]
    lead = f"The {_are(wrong)} wrong, but no node is named. " if wrong else ""
    return f"{lead}{reason} {shape_result(shapes).summary if shapes else ''}".strip()


def _are(outputs: Sequence[str]) -> str:
    return f"{named('output', outputs)} {'are' if outputs[1:] else 'is'}"


def covers(seen: Sequence[Reproduction]) -> tuple[str, ...]:
    """With the shape of every input."""

    def line(each: Reproduction) -> str:
        sample = each.setup.sample
        shapes = ", ".join(f"{name}:{show_shape(v.shape)}" for name, v in sample.feeds.items())
        return "; ".join((f"{sample.label} ({shapes})", *_how_filled(each)))

    return tuple(map(line, _that_ran(seen)))


def covered(seen: Sequence[Reproduction]) -> tuple[Covered, ...]:
    return tuple(
        Covered(
            each.setup.sample.label,
            show_feeds(each.trial.graph.inputs, each.setup.sample.feeds),
            tuple(_how_filled(each)),
        )
        for each in _that_ran(seen)
    )


def _that_ran(seen: Sequence[Reproduction]) -> list[Reproduction]:
    return [each for each in seen if each.observation.outcome.status is Status.RAN]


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


def _how_filled(seen: Reproduction) -> list[str]:
    """A long shape says little if the integers in it stayed small, so their ranges are told."""
    if seen.setup.origin is None:
        return []
    origin, feeds, counts = seen.model.origin.feeds, seen.setup.sample.feeds, seen.model.counts
    grown = [n for n in feeds if any(map(operator.gt, feeds[n].shape, origin[n].shape))]
    plain = [name for name in grown if feeds[name].dtype.kind not in "iu"]
    parts = [
        f"{listing(family(names, feeds), 3)} {how}"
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
