"""`bisect_trt.run`: the command, for callers in Python."""

from __future__ import annotations

import copy
import dataclasses
import html
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError

from bisect_trt.core import findings
from bisect_trt.core.options import FLAGS, Request, parse_flags
from bisect_trt.diagnose.record import Record
from bisect_trt.engines.custom import Candidate
from bisect_trt.errors import InputError
from bisect_trt.fix.advice import advise
from bisect_trt.graph import weights
from bisect_trt.inputs.files import Stored
from bisect_trt.inputs.judge import on_copies
from bisect_trt.inputs.trtexec import show_shapes
from bisect_trt.numerics.arrays import as_array
from bisect_trt.numerics.compare import Judge
from bisect_trt.report.files import write_html
from bisect_trt.report.html.page import render
from bisect_trt.report.terminal import as_text
from bisect_trt.session import investigate
from bisect_trt.session.load import Given
from bisect_trt.session.start import budget_of
from bisect_trt.system.scratch import scratch_folder

Model = str | os.PathLike[str] | onnx.ModelProto
_PATHS = (str, os.PathLike)
_HEIGHT_WITH_FINDINGS, _HEIGHT_WITHOUT = 900, 420  # Of the frame in a notebook, in pixels.


class Result(findings.Findings):
    """The findings of a run. Prints as the terminal report; a notebook shows the HTML one."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON that `bisect-trt show` reads. Replaces only an earlier findings file."""
        findings.check_replaceable(Path(path))
        findings.save(self, Path(path))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the HTML report, and beside it the model for Netron."""
        write_html(self, Path(path))

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return f"<Result {self.label}: {self.summary!r}>"

    def _repr_html_(self) -> str:
        height = _HEIGHT_WITH_FINDINGS if self.findings else _HEIGHT_WITHOUT
        size = f"width: 100%; height: {height}px; border: 0"
        return f'<iframe sandbox style="{size}" srcdoc="{html.escape(render(self))}"></iframe>'


def run(
    model: Model,
    inputs: Any = None,
    *,
    expected: Any = None,
    actual: Any = None,
    good: Model | None = None,
    float_model: Model | None = None,
    candidate: str | Candidate | None = None,
    judge: Judge | str | None = None,
    **options: Any,
) -> Result:
    """Diagnoses a model, as `bisect-trt run` does, and writes no file but the journal.

    `inputs` is a path, one array or tensor, a tuple of them in the model's order, a mapping from
    name to array, or a list of such samples. `expected`, from your framework, and `actual`, from
    your application, each take one sample of outputs in the same forms.
    `judge(name, expected, actual)` says whether an output is good enough. `options` are the
    command's flags, such as `fp16=True` or `max_shapes={"x": (32, 3, 224, 224)}`. With
    `build_only=True` nothing is run, and `only_built` says whether the model builds.

    Raises `BisectError` for bad input, or if the engine is not installed.
    """
    own = None if candidate is None or isinstance(candidate, str) else candidate
    if own is not None and not callable(getattr(own, "build", None)):
        raise InputError("The candidate has no `build` method.", "See `bisect_trt.Candidate`.")
    if inputs is None:
        inputs = []
    samples = inputs if isinstance(inputs, list) else [inputs]
    files = [os.fspath(sample) for sample in samples if isinstance(sample, _PATHS)]
    if files and len(files) < len(samples):
        raise InputError("The inputs mix files and arrays.", "Give one or the other.")
    given = Given(
        [] if files else [_stored(s, f"sample {n}") for n, s in enumerate(samples, 1)],
        _in_memory(expected, "expected"),
        on_copies(judge) if callable(judge) else None,
        own,
        _in_memory(actual, "actual"),
    )
    with scratch_folder() as folder:
        options.update(inputs=files, expected=_as_files(expected), actual=_as_files(actual))
        options.update(candidate=None if own else candidate, judge=None if given.judge else judge)
        for name, other in {"good": good, "float_model": float_model}.items():
            options[name] = None if other is None else _on_disk(other, Path(folder, f"{name}.onnx"))
        # Under a usual name, it could be taken for one of the models in a trtexec line.
        request = _request(_on_disk(model, Path(folder, "ModelProto.onnx")), options)
        found = investigate(request, Record(budget_of(request)), given=given, advise=advise)
    if isinstance(model, onnx.ModelProto):
        found = dataclasses.replace(found, model={**found.model, "path": "a ModelProto"})
    arrays = given.samples or given.expected or given.actual
    in_memory = any(isinstance(other, onnx.ModelProto) for other in (good, float_model))
    if arrays or given.judge or own or in_memory:
        found = dataclasses.replace(found, flags=None)  # No command line can repeat this run.
    return Result(**vars(found))


def _request(model: Path, options: Mapping[str, Any]) -> Request:
    """By way of the flags, so that both are checked alike."""

    def written(value: Any) -> Any:
        if isinstance(value, Mapping) and all(isinstance(v, Iterable) for v in value.values()):
            return show_shapes(value)
        return list(map(written, value)) if isinstance(value, list | tuple) else value

    for name in options.keys() - FLAGS:
        raise TypeError(f"run() got an unexpected keyword argument '{name}'")
    settings = options.get("provider_option")
    if isinstance(settings, Mapping):
        options = {**options, "provider_option": [f"{k}={v}" for k, v in settings.items()]}
    chosen = {name: written(value) for name, value in options.items() if value is not None}
    return parse_flags(model, Request(model, **chosen).flags(), "The options")


def _as_files(outputs: Any) -> list[str]:
    return [os.fspath(outputs)] if isinstance(outputs, _PATHS) else []


def _in_memory(outputs: Any, label: str) -> list[Stored]:
    return [] if outputs is None or _as_files(outputs) else _stored(outputs, label)


def _stored(sample: Any, label: str) -> list[Stored]:
    if not isinstance(sample, Mapping):
        values = sample if isinstance(sample, tuple) else (sample,)
        sample = {f"arr_{position}": value for position, value in enumerate(values)}
    stored = []
    for name, value in sample.items():
        try:
            array = as_array(value)
        except (TypeError, ValueError):
            array = None
        if array is None or (
            array.dtype.kind == "O" and not all(isinstance(i, str) for i in array.flat)
        ):
            raise InputError(f"'{name}' in {label} is not a tensor.", "Give an array of numbers.")
        untyped = not hasattr(value, "dtype")
        stored.append(Stored(str(name), array, Path(label), untyped=untyped, in_memory=True))
    return stored


def _on_disk(model: Model, path: Path) -> Path:
    if isinstance(model, _PATHS):
        return Path(model)
    if not isinstance(model, onnx.ModelProto):
        raise InputError(
            f"A {type(model).__name__} is not an ONNX model.", "Give a path or an onnx.ModelProto."
        )
    if any(map(weights.is_external, weights.model_tensors(model))):
        raise InputError("The ModelProto's weights are not loaded.", "Give its path instead.")
    try:
        path.write_bytes(model.SerializeToString())
    except (EncodeError, ValueError):  # Over 2 GiB, which no file of the user's can be either.
        model, file = copy.deepcopy(model), weights.WeightFile(path.with_suffix(".data"))
        for tensor in weights.model_tensors(model):
            file.take(tensor, path.parent)
        path.write_bytes(model.SerializeToString())
    return path
