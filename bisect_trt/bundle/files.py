"""Writes a reproducer's model and tensors, in every form that a maintainer's tools read."""

from __future__ import annotations

import base64
import io
import json
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from bisect_trt.graph import precision, weights
from bisect_trt.graph.extract import extract
from bisect_trt.graph.types import dimensions
from bisect_trt.system.limits import MAX_MODEL_FILE_BYTES
from bisect_trt.trial import Trial

Tensors = Mapping[str, np.ndarray]


def write_model(trial: Trial, folder: Path) -> None:
    """The model as the engine was given it, with the output ranks that ONNX's checker asks for."""
    graph, experiment = trial.graph, trial.experiment
    by_flag = trial.engine.lowers_by_flag(experiment.config)
    wanted = precision.node_types(graph, experiment, lower=not by_flag)
    if graph.saved and not wanted:
        for file in graph.saved.path.parent.iterdir():
            shutil.copyfile(file, folder / file.name)
        return
    model = extract(graph, experiment).model
    precision.retype(model, graph, wanted, precision.weight_converter(graph, None))
    for value in model.graph.output:
        fact = trial.expected.facts.get(value.name)
        if value.type.HasField("tensor_type") and dimensions(value.type) is None:
            inferred = dimensions(graph.types[value.name])
            value.type.tensor_type.shape.SetInParent()
            rank = len(fact.shape if fact else inferred or ())
            for _ in range(rank):
                value.type.tensor_type.shape.dim.add()
    for tensor in filter(weights.is_external, weights.model_tensors(model)):
        weights.embed(tensor, graph.weights_folder)
    large = model.ByteSize() > MAX_MODEL_FILE_BYTES // 2
    onnx.save(model, folder / "model.onnx", save_as_external_data=large, location="weights.bin")


def write_tensors(feeds: Tensors, expected: Tensors, folder: Path) -> None:
    for name, tensors in (("inputs", feeds), ("expected", expected)):
        with zipfile.ZipFile(folder / f"{name}.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            for key, value in tensors.items():
                archive.writestr(f"{key}.npy", _npy(value))
    for position, value in enumerate(feeds.values()):
        (folder / f"input_{position}.bin").write_bytes(_plain(value).tobytes())

    inputs = [{name: _polygraphy(value) for name, value in feeds.items()}]
    outputs = {
        name: {"values": _polygraphy(value), "polygraphy_class": "LazyArray"}
        for name, value in expected.items()
    }
    iteration = {"outputs": outputs, "runtime": 0.0, "runner_name": "reference"}
    results = [["reference", [{**iteration, "polygraphy_class": "IterationResult"}]]]
    documents = {"inputs": inputs, "expected": {"lst": results, "polygraphy_class": "RunResults"}}
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document), encoding="utf-8")


def _plain(value: np.ndarray) -> np.ndarray:
    """Strings without pickle, and BF16 or FP8 as the unsigned integers of their bits."""
    if value.dtype.kind == "O":
        return value.astype(str)
    return value if value.dtype.isbuiltin == 1 else value.view(f"u{value.itemsize}")


def _npy(value: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(_plain(value), order="C"), allow_pickle=False)
    return buffer.getvalue()


def _polygraphy(value: np.ndarray) -> dict[str, str]:
    return {"array": base64.b64encode(_npy(value)).decode(), "polygraphy_class": "ndarray"}
