"""A model that any working engine gets right. If it fails, no node of the user's is to blame."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx.parser

from bisect_trt.diagnose.explain.wording import engine_title
from bisect_trt.diagnose.problem import Session
from bisect_trt.errors import UnfitError, first_line
from bisect_trt.experiment import EngineInfo, Experiment, Outcome, Status
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import opset_of
from bisect_trt.trial.context import Listener
from bisect_trt.trial.trial import Trial

_MODEL = """<ir_version: 8, opset_import: ["": 17]>
canary (float[2, 2] x) => (float[2, 2] y) { product = MatMul(x, x)  y = Relu(product) }"""
_REFUSES_GPU = ("compute capability", "unsupported sm", "not supported", "unsupported gpu")


def check_engine_works(session: Session, like: Trial | None, listener: Listener) -> Status:
    """Takes the opset and settings of `like`, so that one which nothing survives shows here."""
    model = onnx.parser.parse_model(_MODEL)
    if like is not None:
        model.opset_import[0].version = opset_of(like.graph.model) or 17
    graph = Graph(model, session.scratch)
    feeds = {"x": np.array([[1, -2], [3, 4]], np.float32)}
    # As a repeat trial, since the question is whether the engine works now.
    experiment = Experiment(frozenset({0, 1}), ("y",), feeds, build_repeat=1)
    if like is not None:
        experiment = dataclasses.replace(
            experiment, config=like.experiment.config, build_only=like.experiment.build_only
        )
    context = session.context(graph, listener)
    trial = Trial(context, experiment)
    observation = trial.judge(trial.attempt())
    if observation.outcome.failed or observation.symptom:
        raise _unfit(context.engine, observation.outcome)
    return observation.outcome.status


def _unfit(engine: EngineInfo, outcome: Outcome) -> UnfitError:
    title, said = engine_title(engine), first_line(outcome.message or "its answer is wrong")
    if outcome.status is Status.TIMEOUT:
        return UnfitError(f"Even a two-node model times out on {title}.", "Raise --build-timeout.")
    if engine.gpu and any(words in outcome.message.lower() for words in _REFUSES_GPU):
        older = "Install an earlier one: pip install 'tensorrt-rtx<1.7'."
        return UnfitError(
            f"{title} refuses this GPU, the {engine.gpu}: {said}.",
            older if engine.name == "tensorrt-rtx" else "Install a version that supports it.",
        )
    return UnfitError(
        f"{title} fails here even on a two-node model: {said}.",
        "Check the opset and the build flags, and run `bisect-trt doctor`.",
    )
