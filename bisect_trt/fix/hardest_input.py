"""Searches for the input on which a converted model is furthest from its FP32 original.

A deep model magnifies rounding tenfold or more on one input in a hundred, which a few samples do
not show. Each step varies one of the worst inputs so far, and so gets there in far fewer tries.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from bisect_trt.core.findings import Varied
from bisect_trt.diagnose.locate.handovers import decides
from bisect_trt.diagnose.reproduce.whole_model import Setup
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.vary import Variations
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import numpy_type
from bisect_trt.graph.weights import total_bytes
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.evaluation import Tensors
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.numerics.rounding import convert
from bisect_trt.quantisation.loss import loss_of
from bisect_trt.session.start import Session
from bisect_trt.system.memory import LARGE_WEIGHTS

# With half as many tries, one search in ten ends far short of the worst of 200 real inputs.
_MOST_TRIES = 256
_SECONDS_ON_A_GPU, _SECONDS_SIMULATED = 20.0, 60.0
_TRIES_A_PRODUCT = 4  # The gains of many layers multiply, so a shallow model has little to find.
_PARENTS = 4
# An output counts as at least this share of its usual size, or the search would climb to its zero.
_LEAST_SCALE = 0.5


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
    is_large = total_bytes(graph.model.graph) >= LARGE_WEIGHTS
    if not (samples and session.whole_reference) or is_large:
        return None
    if not (scales := _scales_of_smooth_outputs(graph, samples)):
        return None
    original = session.whole_reference(graph.model, graph.weights_folder)

    def error_on(each: Input) -> float | None:
        try:
            right = original(each.trial.experiment.feeds)
            actual = verifier.tensors(draft, each, simulated=not session.engine.gpu)
        except InconclusiveError:  # The model may refuse such an input, or the time may be up.
            return None
        return _error(graph, right, actual, scales)

    rng = np.random.default_rng(0)
    variations = Variations(graph, rng)
    products = sum(node.op_type in PRODUCTS for node in graph.nodes)
    errors = dict.fromkeys(samples, 0.0)
    seconds = _SECONDS_ON_A_GPU if session.engine.gpu else _SECONDS_SIMULATED
    end, tried = time.monotonic() + seconds, 0
    for turn in range(min(_TRIES_A_PRODUCT * products, _MOST_TRIES)):
        if time.monotonic() > end:
            break
        parent, donor = _parent(errors, samples, turn), samples[rng.integers(len(samples))]
        feeds = variations.of(parent.trial.experiment.feeds, donor.trial.experiment.feeds)
        if feeds is None:
            continue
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


def _error(
    graph: Graph, right: Tensors, actual: Tensors, scales: Mapping[str, float]
) -> float | None:
    """Of the worst output. None if the original has no answer there that its types can hold."""
    errors = []
    for name, scale in scales.items():
        if name not in right or name not in actual:
            return None
        held = convert(right[name], numpy_type(graph.element_type(name)))
        if not np.isfinite(convert(held, np.float32)).all():
            return None
        wrong, total = loss_of({name: right[name]}, actual).sums[name]
        least = right[name].size * (_LEAST_SCALE * scale) ** 2
        errors.append(math.sqrt(wrong / max(total, least, 1e-60)))
    return max(errors)


def _parent(errors: dict[Input, float], samples: Sequence[Input], turn: int) -> Input:
    """Each sample has a turn first, and then the worst inputs so far take turns."""
    if turn < min(len(samples), _MOST_TRIES // 4):
        return samples[turn]
    return list(errors)[turn % len(errors)]


def _scales_of_smooth_outputs(graph: Graph, samples: Sequence[Input]) -> dict[str, float]:
    """How large each is on the samples. Below a decision, the search would only find near ties."""
    deciding = [i for i in range(len(graph.nodes)) if i not in graph.derived and decides(graph, i)]
    below = {*deciding, *graph.descendants(deciding)}
    scales = {}
    for name in graph.outputs:
        if graph.producer.get(name) not in below and graph.element_type(name):
            facts = (each.trial.expected.facts.get(name) for each in samples)
            if sizes := [fact.typical for fact in facts if fact and 0 < fact.typical < math.inf]:
                scales[name] = statistics.mean(sizes)
    return scales
