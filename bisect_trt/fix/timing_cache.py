"""The remedy for a bad tactic: a timing cache from which the builder picks only right ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bisect_trt.core.experiment import Outcome
from bisect_trt.core.findings import Finding, Findings, Fix
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.verifier import Verifier
from bisect_trt.session.start import Session
from bisect_trt.thresholds import MOST_REPEATS

NO_GOOD_BUILD = Fix(
    "not fixed",
    f"None of {MOST_REPEATS['build']} fresh builds avoids the bad tactic, so nothing was written.",
    next_step="Try other --tactic-sources, or another version with --python.",
)


def needs_cache(findings: Sequence[Finding]) -> bool:
    return any(finding.kind == "tactic" for finding in findings)


def cache_path(model: Path) -> Path:
    return model.with_name(model.name + ".timing")


def with_good_cache(model: WholeModel, session: Session, record: Record) -> WholeModel | None:
    """Builds afresh until one passes. Beside other faults, until one lacks the named tactics."""
    record.step("find a good build")
    findings, problem, verifier = (
        record.findings().findings,
        model.problem,
        Verifier(model, session),
    )
    alone = all(finding.kind == "tactic" for finding in findings)
    trial, second_best = verifier.inputs[0].trial, None
    for number in range(1, MOST_REPEATS["build"] + 1):
        outcome = trial.attempt(build_repeat=number)
        if not outcome.timing_cache or _has_bad_tactic(outcome, findings):
            continue
        config = problem.config.but(timing_cache=outcome.timing_cache)
        if not alone:
            return model.but(config=config)
        if not outcome.failed and not trial.judge(outcome).symptom:
            if verifier.full(Draft((), problem, problem.graph, config)).passed:
                return model.but(config=config)
            second_best = second_best or model.but(config=config)
    return second_best  # Another input has a fault of its own, which is for the search.


def with_own_cache(draft: Draft, verifier: Verifier) -> Draft:
    """A remedy may have brought layers that the good cache lacked. This one has them all."""
    cache = verifier.timing_cache(draft) or draft.config.timing_cache
    return replace(draft, config=draft.config.but(timing_cache=cache))


def told_of_cache(fix: Fix, path: Path, findings: Findings) -> Fix:
    """What the search took for the original had the good cache already."""
    return replace(
        fix,
        summary="With a good timing cache, the model agrees with the original on ONNX Runtime.",
        timing_cache=str(path),
        before=findings.outputs,
        latency_before=None,
        changes=(*fix.changes, "build from a timing cache that avoids the bad tactic"),
        costs=(*fix.costs, "The cache holds for this GPU, version and set of flags only."),
        flags=(*fix.flags, f"--timingCacheFile={path}"),
        next_step=fix.next_step.replace("no special flags", "the flags above")
        + " Keep a copy of the cache, since trtexec writes to it.",
    )


def _has_bad_tactic(outcome: Outcome, findings: Sequence[Finding]) -> bool:
    return any(
        layer.tactic == tactic.wrong and not set(layer.nodes).isdisjoint(tactic.nodes)
        for finding in findings
        if finding.proven
        for tactic in finding.tactics
        for layer in outcome.layers
    )
