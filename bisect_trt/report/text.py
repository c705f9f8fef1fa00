"""Small pieces of wording that every report shares."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from bisect_trt.core.findings import (
    Cost,
    Evidence,
    Finding,
    Findings,
    Measurement,
    NodeInfo,
    Point,
    Reach,
    TensorInfo,
)

_DTYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float64": "f64",
    "int64": "i64",
    "int32": "i32",
}
_MOST_TACTICS = 3
_SHORTEST_SHARED_PATH = 10  # A shorter one saves too little to be worth a mention.
BEFORE_THE_FIX = "The diagnosis, before any change"
WHAT_THE_REFERENCE_IS = "The reference is ONNX Runtime with its optimiser off."
_MEANING_OF_KIND = {
    "model": "a fault of the model or its input, not of the engine",
    "export": "a difference between the ONNX model and your framework",
    "caller": "a mistake in how your application calls the engine",
    "tactic": "a fault of one kernel that the builder may pick",
    "nondeterministic": "results that vary between runs or builds",
    "unsupported": "no result from the engine",
    "precision": "too little range, or too few digits",
    "shape": "a fault at only some shapes or profiles",
    "operator": "one operator that is wrong by itself",
    "fusion": "a fault that shows only when nodes are built together",
}


def printable(text: str) -> str:
    """Escape sequences and direction marks in a model's names are shown, not obeyed."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else character
        for character in text
    )


def number(value: float) -> str:
    if not math.isfinite(value):
        return str(value)
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:.2g}" if abs(value) < 10 else f"{value:.0f}"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def size_of(error: float | None) -> str:
    return "NaN/inf" if error is None else number(error)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listing(names: Iterable[str], most: int = 4) -> str:
    items = list(names)
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def named(noun: str, names: Collection[str]) -> str:
    """As in `outputs a and b`."""
    return f"{noun}s {listing(names)}" if len(names) > 1 else f"{noun} {listing(names)}"


def sentences(*parts: str) -> str:
    """Joins those that are not empty."""
    return " ".join(part for part in parts if part)


def shared_start(paths: Sequence[Sequence[str]]) -> list[str]:
    """The parts that all these paths begin with."""
    shared = []
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return shared


def shared_path(names: Sequence[str]) -> str:
    """The module path, such as `/decoder/layers.0/`, that all these names begin with, if any."""
    path = "".join(f"{part}/" for part in shared_start([name.split("/")[:-1] for name in names]))
    return path if len(set(names)) > 1 and len(path) > _SHORTEST_SHARED_PATH else ""


def where(key: str) -> str:
    return f"under `{key}` in the JSON"


def more(count: int, key: str, about: str = "") -> str:
    """For every row that a report leaves out."""
    return ", ".join(filter(None, (f"and {count:,} more", about, where(key))))


def worst_first(measurements: Iterable[Measurement]) -> list[Measurement]:
    def rank(found: Measurement) -> tuple[int, float]:
        state = ("wrong", "unjudged", "right").index(state_of(found))
        return state, -math.inf if found.error is None else -found.error

    return sorted(measurements, key=rank)


def states_of(measurements: Collection[Measurement]) -> str:
    counts = Counter(map(state_of, measurements))
    if len(counts) == 1:
        return f"{'both' if len(measurements) == 2 else 'all'} {min(counts)}"
    return listing(f"{count:,} {state}" for state, count in counts.items())


def error_of(measurement: Measurement | Point) -> str:
    if measurement.error is not None:
        return number(measurement.error)
    return "other shape" if measurement.state == "shape" else "NaN/inf"


def reach(found: Reach) -> str:
    """How large a fault would have had to be, for a run that found none to notice it."""
    runs = f"Compared in {counted(found.runs, 'run')}."
    if found.by_criterion:
        return f"Any fault that misses your tolerance would have been noticed. {runs}"
    if found.error is None:
        return f"A fault is noticed only if it changes an output on these inputs. {runs}"
    if not found.error:
        noticed = "Any change in a result would have been noticed"
    else:
        noticed = f"An error of under {_percent(found.error)} in one node could have been missed"
    if not found.stretches:
        return f"{noticed}. {runs}"
    if found.worst is None:
        noticed += ", though some nodes could hide any error"
    elif _percent(found.worst) != _percent(found.error):
        noticed += f" ({_percent(found.worst)} where rounding is worst)"
    fused = "it changed an output"
    if found.at_outputs:
        fused = f"it changed a result by {_percent(found.at_outputs)} or more"
    hidden = "A bug that vanishes when more tensors are made outputs"
    return f"{noticed}. {hidden} would be noticed only if {fused}. {runs}"


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.01 else f"{number(100 * share)}%"


def type_of(tensor: TensorInfo) -> str:
    shape = "?" if tensor.shape is None else ",".join(map(str, tensor.shape))
    return f"{_DTYPES.get(tensor.dtype, tensor.dtype)}[{shape}]"


def mood(verdict: str) -> str:
    if verdict in ("inconclusive", "unverified", "error"):
        return "unsure"
    return "good" if verdict in ("agree", "builds", "fixed", "not needed") else "bad"


def state_of(measurement: Measurement) -> str:
    return measurement.state if measurement.state in ("right", "unjudged") else "wrong"


def standing(finding: Finding) -> str:
    proven = "proven" if finding.proven else "not proven"
    return ", ".join(filter(None, (finding.kind, finding.cause, proven)))


def kind_in_words(finding: Finding) -> str:
    return f"{standing(finding)} ({_MEANING_OF_KIND[finding.kind]})"


def proof(finding: Finding) -> list[Evidence]:
    """If it is not proven, what is missing comes first."""
    if finding.proven:
        return list(finding.evidence)
    return sorted(finding.evidence, key=lambda item: item.holds)


def operator(node: NodeInfo) -> str:
    """With the attributes that differ from ONNX's defaults."""
    names = (name for name in node.attributes if name not in node.default_attributes)
    return " ".join([node.op_type, *(f"{name}={node.attributes[name]}" for name in names)])


def module_and_line(node: NodeInfo) -> str:
    return ", ".join(filter(None, (node.scope, node.source)))


def origin(node: NodeInfo) -> str:
    """The same, and the control-flow nodes around it."""
    return ", ".join(filter(None, (module_and_line(node), " > ".join(node.inside))))


def circumstances(finding: Finding) -> list[tuple[str, list[str]]]:
    """A label and its line, for each thing that the fault needs or that cures it."""
    rows = []
    for tactic in finding.tactics[:_MOST_TACTICS]:
        right = " or ".join(tactic.right[:_MOST_TACTICS])
        if others := len(tactic.right[_MOST_TACTICS:]):
            right += f" or {counted(others, 'other')}"
        instead = f", where right builds have {right}" if right else ""
        rows.append(("Tactic", f"{tactic.layer}: {tactic.wrong}{instead}"))
    if rest := finding.tactics[_MOST_TACTICS:]:
        rows.append(("", more(len(rest), "tactics")))
    if any(name not in finding.summary for name in finding.triggered_by):
        outputs = ", ".join(finding.triggered_by)
        rows.append(("Trigger", f"it shows only when the model also outputs {outputs}"))
    if finding.hidden_by:
        outputs = ", ".join(finding.hidden_by)
        cure = f"the fault disappears if the model also outputs {outputs} (built and checked)"
        rows.append(("Cure", cure))
    if finding.shapes:
        rows.append(("Shapes", finding.shapes.summary))
    if rate := finding.rate:
        counts = f"wrong in {rate.wrong} of {counted(rate.trials, rate.varies)}"
        rows.append(("Rate", f"{counts} ({rate.low:.0%} to {rate.high:.0%}, at 95% confidence)"))
    return [(label, [line]) for label, line in rows]


def versions(finding: Finding) -> list[str]:
    return [
        f"{v.engine}: minimal model {v.minimal}, whole model {v.whole}" for v in finding.versions
    ]


def spent(cost: Cost) -> str:
    builds = f"{counted(cost.builds, 'build')} in {cost.seconds:.1f} s"
    if cost.recalled:
        return f"{builds} ({counted(cost.recalled, 'result')} reused from earlier runs)"
    return builds


def is_superseded(findings: Findings) -> bool:
    """Once `fix` has had its turn, its own next step stands in for those of the findings."""
    return findings.fix is not None and bool(findings.fix.next_step)


def diagnosis_adds_to_fix(findings: Findings) -> bool:
    """False if the fix's headline says the same: that the model is right, or that nothing ran."""
    fix = findings.fix
    if fix is None:
        return True
    if findings.verdict == "agree":
        return fix.status != "not needed"
    return not (findings.verdict == "inconclusive" and fix.status == "unverified" and fix.changes)
