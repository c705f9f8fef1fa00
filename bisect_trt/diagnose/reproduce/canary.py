"""A model that any working engine gets right. If it fails, no node of the user's is to blame."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx.parser

from bisect_trt.core.experiment import Experiment, Status
from bisect_trt.diagnose.explain import stops
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import opset_of
from bisect_trt.trial import Context, Trial
from bisect_trt.trial.context import Listener

_MODEL = """<ir_version: 8, opset_import: ["": 17]>
canary (float[2, 2] x) => (float[2, 2] y) { product = MatMul(x, x)  y = Relu(product) }"""


def check_engine_works(
    for_graph: Callable[[Graph, Listener], Context], listener: Listener, like: Trial | None = None
) -> Status:
    """Takes the opset and settings of `like`, so that one which nothing survives shows here."""
    model = onnx.parser.parse_model(_MODEL)
    if like is not None:
        model.opset_import[0].version = opset_of(like.graph.model) or 17
    feeds = {"x": np.array([[1, -2], [3, 4]], np.float32)}
    # As a repeat, since the question is whether the engine works now.
    experiment = Experiment(frozenset({0, 1}), ("y",), feeds, build_repeat=1)
    if like is not None:
        experiment = dataclasses.replace(
            experiment, config=like.experiment.config, build_only=like.experiment.build_only
        )
    trial = Trial(for_graph(Graph(model, Path()), listener), experiment)
    observation = trial.judge(trial.attempt())
    if observation.outcome.failed or observation.symptom:
        raise stops.unfit(trial.engine, observation.outcome)
    return observation.outcome.status
