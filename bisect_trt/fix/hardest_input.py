"""Searches for the input on which a converted model is furthest from its FP32 original.

A deep model magnifies rounding tenfold or more on one input in a hundred, which a few samples do
not show. Each step varies one of the worst inputs so far, and so gets there in far fewer tries.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence

import numpy as np

from bisect_trt.core.findings import Varied
from bisect_trt.diagnose.locate.handovers import decides
from bisect_trt.diagnose.reproduce.whole_model import Setup
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.perturb import varied
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import total_bytes
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.interface import interface_of
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.numerics.rounding import is_float
from bisect_trt.quantisation.loss import loss_of
from bisect_trt.session.start import Session
from bisect_trt.system.memory import LARGE_WEIGHTS

_MOST_TRIES, _MOST_SECONDS = 256, 20.0
_TRIES_A_PRODUCT = 4  # The gains of many layers multiply, so a shallow model has little to find.
_PARENTS = 4


class VariedInputFailsError(InconclusiveError):
    """The converted model gives NaN or infinity on an input that the original takes."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(
            "The converted model passes on your samples, but is not finite on inputs near them.",
            "Give more samples, or a larger --margin.",
        )
        self.setup = setup


def search(draft: Draft, verifier: Verifier, session: Session) -> Varied | None:
    """None if the model's inputs cannot be varied, or its outputs not compared one to one."""
    samples = [each for each in verifier.inputs if each.given and not each.setup.sample.random]
    graph = verifier.inputs[0].trial.graph
    outputs = _smooth_outputs(graph)
    is_large = total_bytes(graph.model.graph) >= LARGE_WEIGHTS
    if not (samples and outputs and session.whole_reference) or is_large:
        return None
    original = session.whole_reference(graph.model, graph.weights_folder)

    def error_on(each: Input) -> float | None:
        try:
            right = original(each.trial.experiment.feeds)
            actual = verifier.tensors(draft, each, simulated=not session.engine.gpu)
        except InconclusiveError:  # The model may refuse such an input, or the time may be up.
            return None
        right = {n: right[n] for n in outputs if n in right and is_float(right[n].dtype)}
        if not right or not all(np.isfinite(value).all() for value in right.values()):
            return None
        return loss_of(right, actual).error if actual.keys() >= right.keys() else None

    slots, rng = interface_of(graph).inputs, np.random.default_rng(0)
    products = sum(node.op_type in PRODUCTS for node in graph.nodes)
    errors = dict.fromkeys(samples, 0.0)
    end, tried = time.monotonic() + _MOST_SECONDS, 0
    for turn in range(min(_TRIES_A_PRODUCT * products, _MOST_TRIES)):
        parent, donor = _parent(errors, samples, turn), samples[rng.integers(len(samples))]
        feeds = varied(parent.trial.experiment.feeds, donor.trial.experiment.feeds, slots, rng)
        if feeds is None or time.monotonic() > end:
            break
        origin = parent.setup.origin or parent.setup.sample
        sample = Sample(f"{origin.label} varied ({turn + 1})", feeds)
        setup = dataclasses.replace(parent.setup, sample=sample, origin=origin)
        child = Input(setup, parent.trial.but(feeds=feeds), given=False, perturbed=True)
        if (error := error_on(child)) is None:
            continue
        if not math.isfinite(error):
            raise VariedInputFailsError(setup)
        errors[child], tried = error, tried + 1
        errors = dict(sorted(errors.items(), key=lambda pair: -pair[1])[:_PARENTS])
    return Varied(tried, max(errors.values())) if tried else None


def _parent(errors: dict[Input, float], samples: Sequence[Input], turn: int) -> Input:
    """Each sample has a turn first, and then the worst inputs so far take turns."""
    if turn < min(len(samples), _MOST_TRIES // 4):
        return samples[turn]
    return list(errors)[turn % len(errors)]


def _smooth_outputs(graph: Graph) -> list[str]:
    """Below a ranking or a threshold, the search would only find near ties."""
    deciding = [i for i in range(len(graph.nodes)) if i not in graph.derived and decides(graph, i)]
    below = {*deciding, *graph.descendants(deciding)}
    return [name for name in graph.outputs if graph.producer.get(name) not in below]
