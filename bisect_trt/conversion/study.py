"""Simulates conversions on the reference, and remembers what each one lost."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from bisect_trt.conversion.kept import Kept, Reason, in_float32
from bisect_trt.core.experiment import BuildConfig, EngineInfo, Experiment
from bisect_trt.errors import InconclusiveError
from bisect_trt.graph.index import Graph
from bisect_trt.graph.precision import low_nodes
from bisect_trt.numerics.evaluation import Question, Rounding, Tensors
from bisect_trt.quantisation.loss import Limit, Loss, at_worst, loss_of, pooled
from bisect_trt.quantisation.study import as_input_of
from bisect_trt.quantisation.twins import paired_names
from bisect_trt.thresholds import MOST_TRUSTED_BITS
from bisect_trt.trial import Context


def like_the_engine(engine: EngineInfo, rounding: Rounding) -> Question:
    """Honours every Cast, and computes products as this engine does."""
    bits = max(engine.float32_bits, rounding.operands)
    if engine.float32_bits >= MOST_TRUSTED_BITS:
        return Question(narrow=True)
    coarse = bits if bits < MOST_TRUSTED_BITS else 23
    return Question(narrow=True, half_sums=not rounding.wide_sums, product_bits=coarse)


def share_shown(simulated: Loss, measured: Loss) -> float:
    """How much of an engine's error the simulation has. A limit for the latter shrinks by this."""
    return simulated.error / measured.error if simulated.error < measured.error else 1.0


def whole(graph: Graph, config: BuildConfig, widened: Collection[str] = ()) -> Experiment:
    """With no feeds yet."""
    nodes = frozenset(range(len(graph.nodes)))
    wide = frozenset(graph.index[name] for name in widened if name in graph.index)
    return Experiment(nodes, graph.outputs, {}, config=config, widened=wide)


class ConversionStudy:
    """One model that has or gets 16-bit types, and the samples, known by position.

    `original` is the FP32 model of one that was converted already.
    """

    def __init__(
        self,
        context: Context,
        config: BuildConfig,
        samples: Sequence[Tensors],
        limit: Limit,
        original: Context | None,
    ) -> None:
        self.graph, self.limit = context.graph, limit
        self.everything = range(len(samples))
        self.formats = low_nodes(self.graph, whole(self.graph, config))
        self.question = like_the_engine(context.engine, context.rounding(self.graph, config))
        self._context, self._config, self._original = context, config, original
        self._samples = samples
        self._losses: dict[tuple[tuple[frozenset[str], ...], int], Loss] = {}
        self._exact = functools.cache(self._in_float32)

    def loss(self, kept: Kept, samples: Sequence[int]) -> Loss:
        """Against the FP32 original."""
        return pooled(self._measured(kept, samples))

    def loss_at_worst(self, kept: Kept, samples: Sequence[int]) -> Loss:
        return at_worst(self._measured(kept, samples))

    def beside_float(self, outputs: Mapping[int, Tensors]) -> Loss:
        """Of an engine's outputs, by sample."""
        return pooled(self._loss_of(index, actual) for index, actual in outputs.items())

    def effect_on_worst(
        self, kept: Kept, samples: Sequence[int]
    ) -> Callable[[Collection[str]], float]:
        """How far the outputs move when only some nodes have 16 bits, on the worst sample."""
        losses = dict(zip(samples, self._measured(kept, samples), strict=True))
        worst = max(samples, key=lambda index: (losses[index].rejected, losses[index].error))
        names = frozenset(self.graph.nodes[index].name for index in self.formats)
        question = dataclasses.replace(self.question, product_bits=23)

        def effect(group: Collection[str]) -> float:
            others = in_float32(names.difference(group), Reason.LIMIT)
            actual = self._simulated(others | kept, worst, question)
            return loss_of(self._exact(self._context.graph, worst), actual).error

        return effect

    def _measured(self, kept: Kept, samples: Sequence[int]) -> list[Loss]:
        key = tuple(map(frozenset, (kept.wide, kept.summed, kept.scaled)))
        for index in samples:
            if (key, index) not in self._losses:
                actual = self._simulated(kept, index, self.question)
                self._losses[key, index] = self._loss_of(index, actual)
        return [self._losses[key, index] for index in samples]

    def _loss_of(self, index: int, actual: Tensors) -> Loss:
        expected = self._exact((self._original or self._context).graph, index)
        return loss_of(expected, actual, self.limit.judge)

    def _simulated(self, kept: Kept, index: int, question: Question) -> Tensors:
        experiment = whole(self.graph, self._config, kept.names)
        question = dataclasses.replace(question, summed=[*kept.summed], scaled=[*kept.scaled])
        return _outputs(self._context, experiment, self._samples[index], question)

    def _in_float32(self, graph: Graph, index: int) -> Tensors:
        """Of the model or of its original, under the model's names."""
        context = self._context if graph is self.graph or not self._original else self._original
        inputs = paired_names(list(self.graph.inputs), list(graph.inputs))
        sample = self._samples[index]
        feeds = {new: as_input_of(graph, new, sample[old]) for old, new in inputs.items()}
        found = _outputs(context, whole(graph, BuildConfig()), feeds, Question())
        outputs = paired_names(self.graph.outputs, graph.outputs)
        return {name: found[twin] for name, twin in outputs.items() if twin in found}


def _outputs(
    context: Context, experiment: Experiment, feeds: Mapping[str, np.ndarray], question: Question
) -> Tensors:
    found = context.reference(dataclasses.replace(experiment, feeds=feeds), question)
    if any(name not in found.tensors for name in experiment.outputs):
        for name, gap in found.gaps.items():
            raise InconclusiveError(
                f"The cost of 16 bits cannot be measured, since the reference cannot compute "
                f"{name}: {gap.reason}.",
                "Leave out --float-model and --max-error.",
            )
    if not found.tensors:
        raise InconclusiveError("No output of the model is a tensor, so none was compared.")
    return found.tensors
