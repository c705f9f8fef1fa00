"""Small pieces of wording that every report shares."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

from bisect_trt.findings import (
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
_UNTOLD = Evidence("untold", False, "these findings do not say which check is missing")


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


def each_of(count: int, noun: str, plural: str = "") -> str:
    return f"the only {noun}" if count == 1 else f"each of {counted(count, noun, plural)}"


def listing(names: Iterable[str], most: int = 4) -> str:
    items = list(names)
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def named(noun: str, names: Collection[str]) -> str:
    """As in `outputs a and b`."""
    return f"{noun}{'s' * (len(names) > 1)} {listing(names)}"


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
    def size(error: float | None) -> str:
        if error is None:
            return "any size"
        return f"{100 * error:.2g}%" if error < 0.01 else f"{number(100 * error)}%"

    runs = f"Compared in {counted(found.runs, 'run')}."
    if found.by_criterion:
        return f"Any fault that misses your tolerance would have shown. {runs}"
    if found.error is None:
        return f"A fault that changes no output on these inputs may be of any size. {runs}"
    node = "A node" if found.stretches else "A typical node"
    shown = f"{node} off by {size(found.error)} would have shown" if found.error else "Exact"
    if not found.stretches:
        return f"{shown} in the outputs. {runs}"
    hidden = "only if it changes an output"
    hidden = hidden if found.at_outputs is None else f"from {size(found.at_outputs)}"
    least = f"{shown} in most of {found.stretches} stretches ({size(found.worst)} in the worst)"
    least = least if found.stretches > 1 else f"{shown} in the only stretch"
    return f"{least}. A fault that marks hide shows {hidden}. {runs}"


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


def proof(finding: Finding) -> list[Evidence]:
    """If it is not proven, what is missing comes first."""
    if finding.proven:
        return list(finding.evidence)
    missing = [item for item in finding.evidence if not item.holds] or [_UNTOLD]
    return [*missing, *(item for item in finding.evidence if item.holds)]


def operator(node: NodeInfo) -> str:
    return " ".join([node.op_type, *(f"{key}={value}" for key, value in node.attributes.items())])


def origin(node: NodeInfo) -> str:
    return ", ".join(filter(None, (" > ".join(node.inside), node.scope, node.source)))


def circumstances(finding: Finding) -> list[tuple[str, list[str]]]:
    """A label and its line, for each thing that the fault needs or that cures it."""
    rows = []
    for tactic in finding.tactics[:_MOST_TACTICS]:
        right = " or ".join(tactic.right[:_MOST_TACTICS])
        if others := len(tactic.right[_MOST_TACTICS:]):
            right += f" or {counted(others, 'other')}"
        instead = f", where right builds have {right}" * bool(right)
        rows.append(("Tactic", f"{tactic.layer}: {tactic.wrong}{instead}"))
    if rest := finding.tactics[_MOST_TACTICS:]:
        rows.append(("", more(len(rest), "tactics")))
    if names := finding.triggered_by:
        rows.append(("Trigger", f"the output{'s' * (len(names) > 1)} {', '.join(names)}"))
    if finding.hidden_by:
        rows.append(
            ("Cure", f"marking {', '.join(finding.hidden_by)} hides it (built and checked)")
        )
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
    recalled = f" ({cost.recalled} from the journal)" * bool(cost.recalled)
    return f"{counted(cost.builds, 'build')} in {cost.seconds:.1f} s{recalled}"


def is_superseded(findings: Findings) -> bool:
    """Once `fix` has had its turn, its own next step stands in for those of the findings."""
    return findings.fix is not None and bool(findings.fix.next_step)


def leads_with_fix(findings: Findings) -> bool:
    """With no GPU the diagnosis says only that nothing ran, which the fix says too."""
    fix = findings.fix
    if fix is None or findings.verdict != "inconclusive":
        return False
    return fix.status == "unverified" and bool(fix.changes)
