"""Says which of the user's files a request reads."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import onnx

from bisect_trt.core.options import Request
from bisect_trt.graph.load import read_model
from bisect_trt.graph.weights import external_files
from bisect_trt.inputs.folders import files_in
from bisect_trt.inputs.trtexec import parse_trtexec


def files_read(request: Request, folder: Path) -> list[Path]:
    """For a run in `folder`. Where a name can be read in two ways, both files are listed."""
    pasted = parse_trtexec(request.trtexec, folder / request.model).options
    request = dataclasses.replace(request, **{**pasted, **request.changes()})
    named = [*request.plugins, *request.dynamic_plugins, request.engine, request.timing_cache]
    named += [*request.definitions, str(request.calib or "")]
    named += [
        path for option in request.provider_option for path in option.partition("=")[2].split(";")
    ]
    files = [file for name in named if name for file in _spellings(name, folder)]
    for spec in (*request.inputs, *request.expected, *request.actual):
        parts = spec.split("=")  # FILE or NAME=FILE, and either may hold "=".
        for name in filter(None, ("=".join(parts[start:]) for start in range(len(parts)))):
            files += [file for path in _spellings(name, folder) for file in files_in(path)]
    for model in filter(None, (request.model, request.good, request.float_model)):
        files += [folder / model, *_weight_files(folder / model)]
    return [file for file in dict.fromkeys(files) if os.path.isfile(file)]


def _spellings(name: str, folder: Path) -> tuple[Path, Path]:
    return folder / name, folder / os.path.expanduser(name)


def _weight_files(path: Path) -> Iterator[Path]:
    """Beside the model or, if it is a link, beside its target. A run reads none elsewhere."""
    model = read_model(path)
    graphs = [model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)]
    homes = (path.parent.resolve(), path.resolve().parent)
    for file in (home / name for g in graphs for name in external_files(g) for home in homes):
        if any(map(Path(os.path.realpath(file)).is_relative_to, homes)):
            yield file
