"""The result of a run, and its JSON form. `findings.schema.json` is made from these types."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import re
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bisect_trt.core.options import without_secrets
from bisect_trt.errors import InputError
from bisect_trt.system.destinations import holds_something, write_whole
from bisect_trt.system.limits import MAX_JSON_BYTES

FORMAT_VERSION = 1
Verdict = Literal["agree", "diverge", "fails", "inconclusive"]
Kind = Literal[
    "model",
    "export",
    "caller",
    "tactic",
    "nondeterministic",
    "unsupported",
    "precision",
    "shape",
    "operator",
    "fusion",
]
CheckState = Literal["passed", "failed", "not done"]
ActualState = Literal["rounding", "fault", "unjudged"]
_EXIT_STATUS = {"agree": 0, "builds": 0, "diverge": 1, "fails": 1, "inconclusive": 3}
_BRIEF_CHECKLIST = 4  # Lines of a stored checklist that stand in for its brief form.


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str = ""
    shape: tuple[int | str, ...] | None = None


@dataclass(frozen=True)
class NodeInfo:
    name: str
    op_type: str
    index: int = 0  # Its place in the model file.
    attributes: dict[str, str] = field(default_factory=dict)
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    scope: str = ""
    source: str = ""
    inside: tuple[str, ...] = ()  # The control-flow nodes around it, outermost first.
    reason: str = ""  # The engine's own words for refusing it.
    supporting: bool = False  # It could not be cut away from the others.
    default_attributes: tuple[str, ...] = ()  # Those of `attributes` that have ONNX's default.


@dataclass(frozen=True)
class Measurement:
    tensor: str
    state: str
    error: float | None = None  # None where the tensors differ in shape or in what is finite.
    noise: float | None = None


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    expected: str
    actual: str


@dataclass(frozen=True)
class Evidence:
    check: str
    holds: bool
    detail: str


@dataclass(frozen=True)
class Fusion:
    """How one engine grouped the nodes around a fault: a tuple of node names for each layer."""

    title: str
    layers: tuple[tuple[str, ...], ...]
    layer_names: tuple[str, ...] = ()
    without: tuple[str, ...] = ()  # Nodes near the fault that this engine was not given.


@dataclass(frozen=True)
class Rate:
    varies: Literal["run", "build"]
    wrong: int
    trials: int
    low: float  # The 95% interval of the true rate.
    high: float


@dataclass(frozen=True)
class Tactic:
    """What a wrong build picked for one layer, and what right builds picked."""

    layer: str
    nodes: tuple[str, ...]
    wrong: str
    right: tuple[str, ...] = ()


@dataclass(frozen=True)
class ShapeResult:
    summary: str
    failing: dict[str, tuple[int, ...]]
    passing: dict[str, tuple[int, ...]] | None = None
    profile_matters: bool | None = None
    wrong_rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class VersionResult:
    python: str
    engine: str
    minimal: str  # "wrong", "right", "fails", "builds" or "unknown".
    whole: str


@dataclass(frozen=True)
class FileChange:
    """A change to how a file is saved, which leaves what the model computes as it is."""

    kind: Literal[
        "stale annotations",
        "annotations",
        "IR version",
        "opset",
        "functions",
        "node names",
        "external weights",
        "other",
    ]
    names: tuple[str, ...] = ()  # The tensors, functions or nodes, or the version that it had.


@dataclass(frozen=True)
class Point:
    tensor: str
    depth: int  # Its node's place in running order.
    state: str = ""  # Empty if only its noise is known.
    error: float | None = None
    noise: float | None = None
    carried: bool = False  # Computed by the reference from the culprit's wrong values.


@dataclass(frozen=True)
class HeatMap:
    """The worst error over all other axes. A cell is None where it holds a new NaN or infinity."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    cells: tuple[tuple[float | None, ...], ...]


@dataclass(frozen=True)
class Picture:
    nodes: tuple[NodeInfo, ...] = ()  # The culprit and those around it.
    layers: tuple[Fusion, ...] = ()
    opset: int = 0
    points: tuple[Point, ...] = ()
    tensor: str = ""  # The one that `heat` and `values` show.
    heat: tuple[HeatMap, ...] = ()
    values: tuple[tuple[float | None, ...], ...] = ()  # Expected and actual.


QuantiserCause = Literal[
    "", "clipping", "coarse steps", "outlier channel", "unlike channels", "mask value"
]


@dataclass(frozen=True)
class QuantiserInfo:
    """A runner-up lacks the fields from `cause` on."""

    name: str
    tensor: str
    role: Literal["activation", "weight"]
    dtype: str
    per: Literal["tensor", "channel", "block"]
    effect: float  # The error at the outputs when nothing else is quantised.
    culprit: bool = False
    scope: str = ""
    readers: tuple[str, ...] = ()
    cause: QuantiserCause = ""
    reason: str = ""  # The cause, in words and numbers.
    range: tuple[float, ...] = ()  # With several scales, these four are shares of the range's end.
    values: tuple[float, ...] = ()  # The lowest and the highest.
    typical: float = 0.0  # The median magnitude, zeros aside.
    step: float = 0.0
    clipped: float = 0.0  # A share of the values.
    local_error: float = 0.0
    mask: float = 0.0
    channel: int | None = None  # The one with the largest values.
    channel_peaks: tuple[float, ...] = ()  # That channel's, and the median channel's.
    histogram: tuple[float, ...] = ()  # Shares of the values, in equal bins over `values`.


@dataclass(frozen=True)
class Tradeoff:
    left: int  # Quantisers, once the worst have been removed.
    error: float | None = None


@dataclass(frozen=True)
class Quantisation:
    """The Q/DQ model against float, both on the reference. An error of None is not finite."""

    error: float | None
    samples: int
    quantisers: int
    against: Literal["float model", "float activations"] = "float model"
    summary: str = ""
    remarks: tuple[str, ...] = ()
    engine_error: float | None = None  # The engine against the Q/DQ model, if it ran.
    total_error: float | None = None  # The engine against float.
    simulated: bool = False  # The pairs were placed from a calibration cache.
    unscaled: tuple[str, ...] = ()  # Layers for whose inputs that cache has no scale.
    limit: float | None = None
    acceptable: bool | None = None  # None with neither a limit nor a judge.
    rejected: int = 0  # Samples that the judge refused.
    outputs: tuple[Measurement, ...] = ()
    uncounted: tuple[str, ...] = ()  # Quantisers of weights whose float values are unknown.
    floor: float | None = None  # The error with every other quantiser removed.
    remaining: float | None = None  # The error with the culprits removed.
    each_needed: bool = False
    ranking: tuple[QuantiserInfo, ...] = ()
    curve: tuple[Tradeoff, ...] = ()
    exclude: tuple[str, ...] = ()  # Nodes of the float model, for quantising it again.
    runs: int = 0  # Variants of the model that the reference ran.


@dataclass(frozen=True)
class Finding:
    kind: Kind
    proven: bool
    nodes: tuple[NodeInfo, ...]
    first_bad_tensor: str | None = None
    hidden_by: tuple[str, ...] = ()
    triggered_by: tuple[str, ...] = ()
    summary: str = ""
    next_step: str = ""
    cause: str = ""  # For precision, what ran out. For unsupported, how the engine failed.
    message: str = ""
    affected_outputs: tuple[str, ...] = ()
    input_errors: tuple[Measurement, ...] = ()
    output_errors: tuple[Measurement, ...] = ()
    wrong_elements: int | None = None
    worst_elements: tuple[Element, ...] = ()
    path: tuple[Measurement, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    fusion: tuple[Fusion, ...] = ()
    rate: Rate | None = None
    shapes: ShapeResult | None = None
    only_on_given_input: bool | None = None
    remarks: tuple[str, ...] = ()
    versions: tuple[VersionResult, ...] = ()
    picture: Picture | None = None
    cured_by: tuple[FileChange, ...] = ()
    tactics: tuple[Tactic, ...] = ()
    places: tuple[tuple[str, ...], ...] = ()  # The nodes of each, if the fault has several.

    def __repr__(self) -> str:
        proven = "proven" if self.proven else "not proven"
        return f"<Finding {self.kind}, {proven}: {self.summary!r}>"


@dataclass(frozen=True)
class BuildRecord:
    step: str
    nodes: int
    outputs: int
    outcome: str
    seconds: float
    showed: str = ""


@dataclass(frozen=True)
class Cost:
    builds: int = 0
    seconds: float = 0.0
    runs: int = 0
    recalled: int = 0  # Answers from the journal.
    unused_builds: int = 0  # Begun on idle cores ahead of need, and never asked for.


@dataclass(frozen=True)
class Attempt:
    remedy: str
    result: str
    latency: float | None = None


@dataclass(frozen=True)
class Recovery:
    """What a fix leaves of the quantisation. Errors are against float, on the reference."""

    quantisers: int
    quantisers_left: int
    layers: int  # Convolutions and matrix products that had a quantised operand.
    layers_left: int
    error: float | None  # Over all samples.
    chosen_on: int
    held_out: int  # Samples that had no part in the choice.
    held_out_error: float | None = None
    rescaled: tuple[str, ...] = ()
    per_channel: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    float_layers: tuple[str, ...] = ()
    symmetric: tuple[str, ...] = ()  # Moved to symmetric INT8 first, for the engine's sake.


@dataclass(frozen=True)
class Headroom:
    """The tensor in a 16-bit type that comes nearest to the end of that type's range."""

    tensor: str
    peak: float
    share: float  # Of the type's largest value.
    dtype: str


@dataclass(frozen=True)
class NodeGroup:
    """Nodes of one module that a fix keeps in FP32 for one reason."""

    reason: str
    module: str  # With `*` for the number of a repeated block. Empty if the exporter left none.
    nodes: tuple[str, ...]
    # "float32" throughout. For products also "sums", or "scaled" down with only the result in FP32.
    how: str = "float32"


@dataclass(frozen=True)
class Conversion:
    """How far a model in FP16 or BF16 is from its FP32 original, over all samples."""

    summary: str
    outputs: tuple[Measurement, ...]
    simulated: bool  # On the reference, with every Cast honoured, and not on the engine.
    limit: float | None = None
    headroom: Headroom | None = None
    chosen_on: int = 0  # The rest is of a fix: so many samples chose its nodes,
    held_out: int = 0  # and so many had no part in that.
    held_out_error: float | None = None


@dataclass(frozen=True)
class Varied:
    """A search among inputs like the samples, for that on which a conversion errs most."""

    inputs: int
    error: float  # Of the worst output on that input, against the FP32 original.


@dataclass(frozen=True)
class Stage:
    """One file of a split."""

    path: str
    on_engine: bool  # False if it runs on ONNX Runtime.
    share: float  # Of the model's arithmetic, on the first sample.
    flags: tuple[str, ...] = ()  # For trtexec, to build its engine.


@dataclass(frozen=True)
class Fix:
    status: Literal["fixed", "not needed", "not fixed", "unverified"]
    summary: str
    next_step: str = ""
    path: str = ""  # The model that was written.
    changes: tuple[str, ...] = ()
    float32_nodes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # For trtexec, to build the written model.
    older_flags: tuple[str, ...] = ()  # To the same end on the original, if weakly typed.
    before: tuple[Measurement, ...] = ()
    after: tuple[Measurement, ...] = ()  # The worst over `covers`.
    covers: tuple[str, ...] = ()
    latency_before: float | None = None  # Seconds a run.
    latency_after: float | None = None
    latency_float32: float | None = None  # With every node in FP32.
    attempts: tuple[Attempt, ...] = ()
    costs: tuple[str, ...] = ()  # What the changes give up.
    unchecked: tuple[str, ...] = ()  # Of a model that was written with no GPU.
    parts: tuple[str, ...] = ()  # The files of a split, beside the main engine's at `path`.
    stages: tuple[Stage, ...] = ()  # Of a split, in running order.
    older_flags_verified: bool = False  # The original was built with them, and passed every check.
    timing_cache: str = ""  # The file beside the model, without which it may build wrongly.
    recovery: Recovery | None = None
    converted_to: str = ""  # "FP16" or "BF16". `before` is then of a plain conversion.
    simulated: bool = False  # `after` comes from the reference, since no engine ran.
    float32_groups: tuple[NodeGroup, ...] = ()
    headroom: Headroom | None = None
    conversion: Conversion | None = None  # With --max-error or --float-model.
    node_count: int = 0  # Of the changed model, before a conversion adds its Casts.
    varied: Varied | None = None


@dataclass(frozen=True)
class Reach:
    """What an `agree` rules out. Each error is one node's, relative, and None if any could hide."""

    error: float | None  # The smallest that would have been seen, at a typical node,
    worst: float | None  # and where rounding hides the most.
    at_outputs: float | None  # The same by the outputs alone, as for a fault that marks hide.
    stretches: int  # How many were checked.
    runs: int
    by_criterion: bool = False  # The user's tolerance or judge decided, and not these errors.


@dataclass(frozen=True)
class Covered:
    """One input that was compared."""

    label: str
    sizes: str  # By the model's own dimension names, where it has any.
    filled: tuple[str, ...] = ()  # How a sample was stretched to these sizes.


@dataclass(frozen=True)
class CheckRecord:
    """How one check ended for one subject, on some inputs."""

    check: str
    subject: str
    state: CheckState
    inputs: tuple[str, ...] = ()  # Empty if the check is about no input in particular.
    reason: str = ""


@dataclass(frozen=True)
class Actual:
    """The outputs that the user's own application gave."""

    state: ActualState
    summary: str
    outputs: tuple[Measurement, ...] = ()
    same_as_our_build: bool | None = None  # None if ours was not run on that input.


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()
    cost: Cost = Cost()
    summary: str = ""
    next_step: str = ""
    notes: tuple[str, ...] = ()
    complete: bool = True  # False while the run goes on, and if it was cut short.
    model: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    covers: tuple[str, ...] = ()  # The inputs and shapes that were compared.
    outputs: tuple[Measurement, ...] = ()
    suspects: tuple[str, ...] = ()  # The narrowest range so far, if the search did not end.
    checklist: tuple[str, ...] = ()
    experiments: tuple[BuildRecord, ...] = ()
    format_version: int = FORMAT_VERSION
    flags: tuple[str, ...] | None = None  # Those of the run, less its budgets.
    fix: Fix | None = None
    reach: Reach | None = None
    actual: Actual | None = None
    engine_layers: tuple[str, ...] = ()  # How those of the user's engine file differ from ours.
    quantisation: Quantisation | None = None
    covered: tuple[Covered, ...] = ()  # One for each of `covers`.
    checklist_in_brief: str = ""
    unlisted_suspects: int = 0  # Those beyond the end of `suspects`.
    only_built: bool = False  # It passed --build-only, which says nothing of its values.
    checks: tuple[CheckRecord, ...] = ()  # All that the verdict rests on.
    conversion: Conversion | None = None

    @property
    def label(self) -> str:
        """The verdict as a report gives it."""
        passed = self.only_built and self.complete and self.verdict == "inconclusive"
        return "builds" if passed else self.verdict

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.label]


def has_evidence(finding: Finding, check: str) -> bool:
    return any(item.check == check and item.holds for item in finding.evidence)


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def to_json(findings: Findings) -> str:
    document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(findings)}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def save(findings: Findings, path: Path) -> None:
    write_whole(path, to_json(findings).encode())


def check_replaceable(path: Path) -> None:
    if not holds_something(path):
        return
    try:
        load(path)
    except InputError:
        raise InputError(
            f"{path} exists and is not a findings file, so it will not be replaced.",
            "Give the findings another name.",
        ) from None


def load(path: Path, content: bytes | None = None) -> Findings:
    hint = "Give a JSON file that `bisect-trt run` wrote."
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError("it is over 1 GiB")
        document = json.loads(path.read_bytes() if content is None else content)
        version = document["format_version"] if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, which is newer than this release.",
                "Upgrade bisect-trt.",
            )
        return migrated(decode(Findings, document, "the file"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except KeyError as error:
        raise InputError(f"{path} is not a findings file: it has no {error}.", hint) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a findings file: {error}.", hint) from error


def migrated(stored: Findings) -> Findings:
    """Fills in what earlier releases did not save, so that no other code needs to know of them."""
    changes: dict[str, Any] = {"findings": tuple(map(_with_missing_proof, stored.findings))}
    if stored.flags:  # The values of --via and --trtexec were saved whole, and may hold keys.
        changes["flags"] = without_secrets(stored.flags)
    if not stored.covered:
        changes["covered"] = tuple(map(_covered, stored.covers))
    if not stored.checklist_in_brief:
        brief = list(stored.checklist[:_BRIEF_CHECKLIST])
        if len(stored.checklist) > _BRIEF_CHECKLIST:
            brief.append("The rest is under `checklist` in the JSON.")
        changes["checklist_in_brief"] = " ".join(brief)
    return dataclasses.replace(stored, **changes)


def _with_missing_proof(finding: Finding) -> Finding:
    """Every finding that is not proven has a piece of evidence that says why."""
    if finding.proven or not all(item.holds for item in finding.evidence):
        return finding
    detail = "the release that saved these findings did not say which check is missing"
    untold = Evidence("untold", holds=False, detail=detail)
    return dataclasses.replace(finding, evidence=(*finding.evidence, untold))


def _covered(line: str) -> Covered:
    """Reads a line of `covers`, such as `a.npy at max (x:4x8); x repeated`."""
    start, *filled = line.split("; ")
    if found := re.fullmatch(r"(.*) \(([^()]*)\)", start):
        return Covered(found[1], found[2], tuple(filled))
    return Covered(line, "shapes not saved")


_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def decode(wanted: Any, value: Any, where: str) -> Any:
    """Turns parsed JSON into the type `wanted`. `where` names the value in an error."""
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if dataclasses.is_dataclass(wanted) and isinstance(value, dict):
        return _decode_record(wanted, value, where)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            with contextlib.suppress(ValueError):
                return decode(option, value, where)
    elif origin is tuple and isinstance(value, list):
        return tuple(decode(arguments[0], item, where) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: decode(arguments[1], item, where) for key, item in value.items()}
    elif wanted is float:
        if type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return float(value)
    elif (origin is Literal and value in arguments) or type(value) is wanted:
        return value
    raise ValueError(f"{where} has the wrong type")


def _decode_record(record: Any, keys: dict[str, Any], where: str) -> Any:
    """Keys that a later release has added are passed over."""
    hints = _hints(record)
    known = {key: decode(hints[key], item, key) for key, item in keys.items() if key in hints}
    try:
        return record(**known)
    except TypeError:
        raise ValueError(f"{where} lacks a required key") from None
