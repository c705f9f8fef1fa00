"""The one-sentence verdict and the next step for each kind of finding."""

from __future__ import annotations

from typing import Any

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.experiment import EngineInfo
from bisect_trt.findings import Finding, has_evidence

_ENGINE_TITLES = {
    "tensorrt": "TensorRT",
    "tensorrt-rtx": "TensorRT-RTX",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-tensorrt": "ONNX Runtime",
}


def engine_title(engine: EngineInfo) -> str:
    return f"{_ENGINE_TITLES.get(engine.name, engine.name)} {engine.version}".strip()


def of_divergence(
    finding: Finding, engine: EngineInfo, places: tuple[str, str] | None = None
) -> dict[str, Any]:
    """`places` is from `describe.pattern_in_places`."""
    names = [node.name for node in finding.nodes if not node.supporting]
    subject, several, title = _subject(finding), len(names) > 1, engine_title(engine)
    verb = "are" if several else "is"
    if has_evidence(finding, "runs_part_here"):
        summary = f"On {title} the results differ from run to run, first at {subject}"
    elif places and finding.kind == "precision":
        summary = f"{finding.message}. In all, {places[0]} is wrong {places[1]}"
    elif places:
        summary = f"{places[0]} is {'sometimes ' * bool(finding.rate)}wrong on {title} {places[1]}"
    elif finding.rate:
        rate = finding.rate
        summary = (
            f"{subject} {verb} wrong in {rate.wrong} of {rate.trials} {rate.varies}s on {title}"
        )
    elif finding.kind == "precision":
        summary = finding.message
    elif not has_evidence(finding, "cut_fails"):
        summary = f"On {title} the error first shows at {subject}, but only in the whole model"
    else:
        summary = f"{subject} {verb} wrong {'together ' if several else ''}on {title}"
    if finding.triggered_by:
        summary += f", when the model also outputs {listing(finding.triggered_by)}"
    return {"summary": summary + ".", "next_step": _next_step(finding)}


def of_failure(
    finding: Finding, engine: EngineInfo, stage: str, places: tuple[str, str] | None = None
) -> dict[str, Any]:
    subject, title = " ".join(places) if places else _subject(finding), engine_title(engine)
    if finding.cause in ("crash", "timeout"):
        summary = f"{title} {'crashes' if finding.cause == 'crash' else 'hangs'} on {subject}"
        summary += f" at the {stage} stage"
    else:
        summary = f"{title} cannot {stage} {subject}"
    if finding.triggered_by:
        summary += f", when the model also outputs {listing(finding.triggered_by)}"
    return {"summary": summary + ".", "next_step": _next_step(finding)}


def _subject(finding: Finding) -> str:
    nodes = [node for node in finding.nodes if not node.supporting]
    names = [node.name for node in nodes]
    if len(names) > 4:
        subject = f"{len(names)} nodes from {names[0]} to {names[-1]}"
    else:
        subject = listing(names)
    return f"{subject} inside {nodes[0].inside[-1]}" if nodes and nodes[0].inside else subject


def _next_step(finding: Finding) -> str:
    if finding.kind == "precision":
        return "`bisect-trt fix` keeps that part in FP32. Or scale its values into range."
    if finding.hidden_by:
        return f"Add {listing(finding.hidden_by)} to the model's outputs to avoid it."
    if finding.triggered_by:
        return f"Drop the output {listing(finding.triggered_by)} to avoid it."
    if finding.shapes:
        return "Build for the shapes that are right."
    return "Write that part with other operators."
