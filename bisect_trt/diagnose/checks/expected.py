"""`--expected`: the reference gives what the user's framework gave. This needs no engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.classify import saturation
from bisect_trt.diagnose.classify.export import (
    ExportDiffers,
    compare_expected,
    left_to_the_framework,
)
from bisect_trt.diagnose.explain import export, notes, reasons
from bisect_trt.diagnose.reproduce import reference_limits
from bisect_trt.diagnose.reproduce.observe import ModelRun, without_running
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial import Observation


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    listener, all_close = subject.model.listener, True
    samples = [sample for sample in subject.model.problem.samples if sample.expected]
    differing: list[Sample] = []
    agreeing: list[Sample] = []
    first = None
    for sample in samples:
        ours = on_sample(subject, sample)
        theirs = compare_expected(ours)
        if theirs.symptom and (why := _not_comparable(ours, theirs)):
            all_close = False
            yield CheckResult("not done", ours, *why)
            continue
        if theirs.symptom:
            differing.append(sample)
            first = first or (ours, theirs)
            continue
        agreeing.append(sample)
        doubt = notes.doubt(theirs, tolerated=subject.model.problem.judge is not None)
        if any(not found.error and not found.right for found in theirs.comparisons.values()):
            yield CheckResult("not done", ours, notes.export_doubtful(doubt))
        else:
            yield CheckResult("passed", ours)
            if doubt:
                listener.warn(notes.export_doubtful(doubt))
        all_close = all_close and not doubt
    if first:
        yield _differs(*first, differing, agreeing)
    elif samples and all_close and not any(sample.inner for sample in samples):
        listener.note(notes.EXPORT_SOUND)


def _not_comparable(ours: ModelRun, theirs: Observation) -> reasons.Said | None:
    excused = left_to_the_framework(ours.model.trial(ours.setup.sample.feeds))
    if not theirs.symptom.wrong.keys() <= excused.keys():
        return None
    name = next(iter(theirs.symptom.wrong))
    return export.left_to_the_framework(name, ours.trial.graph.nodes[excused[name]])


def on_sample(subject: Subject, sample: Sample) -> ModelRun:
    """Our run of a sample. One outside the profile, or after a failure, was never run."""
    ran = (each for each in subject.runs if each.setup.sample is sample)
    return next(ran, None) or without_running(subject.model, sample)


def _differs(
    ours: ModelRun, theirs: Observation, differing: list[Sample], agreeing: list[Sample]
) -> CheckResult:
    """It is the export's fault only if our build does not differ from the reference too."""
    if not ours.bad and (unknown := reference_limits.unknown_in(ours.trial)):
        return CheckResult(
            "failed", ours, *reasons.unknown_node_or_export(ours.trial.names(unknown))
        )
    if not ours.bad:
        proven = any(wrong.comparison.wrong for wrong in theirs.symptom.wrong.values())
        fault = ExportDiffers(ours.trial, "export", proven=proven, observation=theirs)
        fault = replace(fault, engine_ran=bool(ours.observation.comparisons))
        fault = replace(fault, differing=tuple(differing), agreeing=tuple(agreeing))
        cause = saturation.behind(fault) or fault
        return CheckResult("failed", ours, reasons.EXPECTED_DIFFERS, fault=cause)

    if ours.observation.outcome.failed:
        warning = notes.EXPECTED_DIFFERS
    elif theirs.match(ours.observation.symptom) is Match.SAME:
        warning = notes.EXPECTED_AS_CANDIDATE
    else:
        warning = notes.EXPECTED_AS_NEITHER
    ours.trial.listener.warn(warning)
    return CheckResult("failed", ours, warning)
