"""What is said of a whole run: its summary, and the warnings beside an `agree`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.findings import Finding, Measurement
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin, Subject
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.explain.finding import shape_result
from bisect_trt.diagnose.fault import ShapeDependence
from bisect_trt.report.text import named
from bisect_trt.thresholds import NOTABLE_ERROR

NOT_ENDED = "The run has not ended."


def agree(engines: Sequence[EngineInfo]) -> str:
    titles = " and ".join(engine.title for engine in engines)
    if len(engines) == 1:
        return f"{titles} agrees with the reference."
    return f"{titles} agree with the reference."


def beside_agreement(compared: Sequence[CheckResult]) -> Iterator[str]:
    runs = [result.run for result in compared if result.run]
    if any(each.observation.symptom for each in runs):
        yield notes.PASSES_BEYOND_ROUNDING
    error = max(found.error for each in runs for found in each.observation.comparisons.values())
    if error > NOTABLE_ERROR:
        yield notes.notable_error(error)
    if all(each.setup.sample.random for each in runs):
        yield notes.RANDOM_INPUT


def title_of(subject: Subject) -> str:
    engine = subject.model.context.engine.title
    return engine if subject.origin is Origin.OUR_BUILD else f"{subject.origin.value} on {engine}"


def of_findings(found: Sequence[Finding]) -> str:
    if len(found) == 1:
        return found[0].summary
    proven = sum(finding.proven for finding in found)
    every = "both" if proven == 2 else "all"
    count = every if proven == len(found) else f"{proven or 'none'} of them"
    return f"Found {len(found)} separate faults, {count} proven."


def more_to_find(reason: str, next_step: str) -> str:
    return f"{reason} There may be more to find. {next_step}".strip()


def no_node(outputs: Sequence[Measurement], reason: str, shapes: ShapeDependence | None) -> str:
    wrong = [m.tensor for m in outputs if m.state not in ("right", "unjudged")]
    lead = f"The {_are(wrong)} wrong, but no node is named. " if wrong else ""
    return f"{lead}{reason} {shape_result(shapes).summary if shapes else ''}".strip()


def _are(outputs: Sequence[str]) -> str:
    return f"{named('output', outputs)} {'are' if len(outputs) > 1 else 'is'}"
