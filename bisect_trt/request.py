"""Everything that a user can ask of a run. Importing this loads nothing heavy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

CANDIDATES = ("tensorrt", "tensorrt-rtx", "onnxruntime", "onnxruntime-tensorrt")
# These say how much to spend and where, and so are no part of what was asked.
_SPENDING = frozenset(
    "max_builds time_limit build_timeout workers journal journal_size no_journal".split()
)


@dataclass(frozen=True)
class Request:
    """The fields are the flags of `bisect-trt run`."""

    model: Path
    inputs: Sequence[str] = ()
    expected: Sequence[str] = ()
    good: Path | None = None
    seed: int = 0

    candidate: str | None = None
    reference: str = "cpu"
    python: Sequence[str] = ()
    via: str = ""

    trtexec: str = ""
    fp16: bool = False
    bf16: bool = False
    no_tf32: bool = False
    strongly_typed: bool = False
    sparse_weights: bool = False
    optimization_level: int | None = None
    workspace: str | None = None
    timing_cache: str | None = None
    plugins: Sequence[str] = ()
    provider_option: Sequence[str] = ()
    engine: str | None = None
    min_shapes: Sequence[str] = ()
    opt_shapes: Sequence[str] = ()
    max_shapes: Sequence[str] = ()
    shapes: Sequence[str] = ()

    atol: float | None = None
    rtol: float | None = None
    strategy: str = "auto"
    max_marks: int = 256
    rebuilds: int | None = None
    max_builds: int | None = None
    time_limit: float | None = None
    build_timeout: float | None = None
    workers: int | None = None
    journal: Path | None = None
    journal_size: str | None = None
    no_journal: bool = False

    def changes(self, saved: bool = False) -> dict[str, Any]:
        """The fields that are not at their default. `saved`: only those that findings keep."""
        return {
            field.name: value
            for field in fields(self)[1:]
            if (value := getattr(self, field.name)) not in (field.default, [])
            and not (saved and field.name in _SPENDING)
        }

    def flags(self, saved: bool = False) -> tuple[str, ...]:
        """As they would be typed after the model."""
        return tuple(
            flag_of(name) if item is True else f"{flag_of(name)}={item}"
            for name, value in self.changes(saved).items()
            for item in (value if isinstance(value, list | tuple) else [value])
        )


def flag_of(field: str) -> str:
    return "--input" if field == "inputs" else "--" + field.replace("_", "-")
