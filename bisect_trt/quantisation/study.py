"""Runs variants of a quantised model on the reference, and remembers what each one lost."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from bisect_trt.errors import InconclusiveError, InputError
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions, numpy_type
from bisect_trt.numerics.evaluation import Tensors, WholeReference
from bisect_trt.numerics.rounding import is_float
from bisect_trt.quantisation.loss import Limit, Loss, at_worst, loss_of, pooled
from bisect_trt.quantisation.quantisers import Quantiser, channel_axis, find_quantisers
from bisect_trt.quantisation.twins import match, paired_names
from bisect_trt.quantisation.values import Values, merged, summarise
from bisect_trt.quantisation.variants import Plan, Variants

# A ranking takes many runs, so it uses only the worst samples: enough of them to hold this many
# output elements, which pins an error down to a percent or two.
_ELEMENTS_TO_RANK_BY = 4096
_SAMPLES_TO_RANK_BY = (2, 8)
_SAMPLES_FOR_VALUES = 32


class Study:
    """One quantised model, its float model if there is one, and the samples, known by position."""

    def __init__(
        self,
        graph: Graph,
        original: Graph | None,
        samples: Sequence[Tensors],
        limit: Limit,
        reference: WholeReference,
        scratch: Path,
    ) -> None:
        self.graph, self.original, self.samples, self.limit = graph, original, samples, limit
        self.everything = range(len(samples))
        self.runs = 0  # Variants that the reference was given.
        self.quantisers = find_quantisers(graph)
        self._reference = reference
        self._losses: dict[tuple[frozenset, int, bool], Loss] = {}
        self._values: dict[tuple[Quantiser, int], Values] = {}
        self._expected: dict[int, Tensors] = {}
        self._unquantised: dict[int, Tensors] = {}
        self._quantised: dict[int, Tensors] = {}
        twins = None if original is None else match(graph, self.quantisers, original)
        folder = Path(tempfile.mkdtemp(prefix="quantised-", dir=scratch)).resolve()
        self.variants = Variants(graph, self.quantisers, twins, folder)
        # Those whose loss is counted, and which can so be blamed.
        self.counted = [q for q in self.quantisers if not q.is_bias and self.variants.has_float(q)]

    def of(self, graph: Graph, original: Graph) -> Study:
        """Of another model, with the same samples and limit."""
        scratch = self.variants.folder.parent
        return Study(graph, original, self.samples, self.limit, self._reference, scratch)

    def loss(self, plan: Plan, samples: Sequence[int]) -> Loss:
        """Against the float model."""
        return pooled(self._measured(plan, samples, against_float=True))

    def loss_at_worst(self, plan: Plan, samples: Sequence[int]) -> Loss:
        return at_worst(self._measured(plan, samples, against_float=True))

    def beside_float(self, outputs: Mapping[int, Tensors]) -> Loss:
        """Of an engine's outputs, by sample."""
        pairs = zip(self.expected(list(outputs)), outputs.values(), strict=True)
        return pooled(loss_of(expected, actual, self.limit.judge) for expected, actual in pairs)

    def beside_itself(self, outputs: Mapping[int, Tensors]) -> Loss:
        """The same against the quantised model."""
        pairs = zip(self._as_it_is(list(outputs)), outputs.values(), strict=True)
        return pooled(loss_of(expected, actual) for expected, actual in pairs)

    def effect_on_worst(
        self, plan: Plan, samples: Sequence[int], grids: Plan
    ) -> Callable[[Collection[Quantiser]], float]:
        """Measures groups on the samples that `plan` does worst on. `grids` replace their own."""
        losses = dict(zip(samples, self._measured(plan, samples, against_float=True), strict=True))
        total = pooled(losses.values())
        name = max(total.errors, key=total.errors.__getitem__)
        worst = sorted(samples, key=lambda i: (-losses[i].rejected, -losses[i].sums[name][0]))
        enough = math.ceil(_ELEMENTS_TO_RANK_BY / max(self.expected(worst[:1])[0][name].size, 1))
        chosen = worst[: np.clip(enough, *_SAMPLES_TO_RANK_BY)]
        return lambda group: self.effect(group, chosen, grids)

    def effect(self, group: Collection[Quantiser], samples: Sequence[int], grids: Plan) -> float:
        """How far the outputs move when these are quantised, and nothing else is."""
        plan = {
            q: grids[q] if q in group else None
            for q in self.counted
            if q not in group or q in grids
        }
        return pooled(self._measured(plan, samples, against_float=False)).error

    def expected(self, samples: Sequence[int]) -> list[Tensors]:
        """The float model's outputs, under the quantised model's names."""
        if self.original is None:
            return self._without_quantisers(samples)
        missing = [i for i in samples if i not in self._expected]
        if missing:
            original = self.original
            inputs = paired_names(list(self.graph.inputs), list(original.inputs))
            outputs = paired_names(self.graph.outputs, original.outputs)
            bare = Variants(original, (), None, original.weights_folder)
            run = self._reference(bare.to_simulate({}, [*outputs.values()]), bare.folder)
            for index in missing:
                feeds = self.samples[index]
                given = run(
                    {new: as_input_of(original, new, feeds[old]) for old, new in inputs.items()}
                )
                self._expected[index] = {n: given[t] for n, t in outputs.items() if t in given}
        return [self._expected[index] for index in samples]

    def values(self, samples: Sequence[int]) -> dict[Quantiser, Values]:
        """What each quantiser would read if nothing before it were quantised."""
        activations = [q for q in self.counted if not q.is_weight]
        if len(samples) > _SAMPLES_FOR_VALUES:
            errors = [loss.error for loss in self._measured({}, samples, against_float=True)]
            samples = [samples[i] for i in np.argsort(errors)[-_SAMPLES_FOR_VALUES:]]
        missing = [i for i in samples if any((q, i) not in self._values for q in activations)]
        names = [q.pairs[0].result for q in activations]
        for index, tensors in self._run(dict.fromkeys(self.counted), missing, names):
            for q, name in zip(activations, names, strict=True):
                axis = self._channels(q, tensors[name].ndim)
                self._values[q, index] = summarise(tensors[name], q.grid, axis)
        seen = {q: merged([self._values[q, index] for index in samples]) for q in activations}
        return {q: seen.get(q) or self._weights[q] for q in self.counted}

    def twin_of(self, index: int) -> onnx.NodeProto:
        """The float model's node, or else our own."""
        twins = self.variants.twins
        if self.original is None or twins is None or index not in twins.nodes:
            return self.graph.nodes[index]
        return self.original.nodes[twins.nodes[index]]

    @functools.cached_property
    def _weights(self) -> dict[Quantiser, Values]:
        found = {}
        for q in self.counted:
            if q.is_weight:
                values = self.variants.float_values(q)
                found[q] = summarise(values, q.grid, channel_axis(self.graph, q, values.ndim))
        return found

    def _channels(self, activation: Quantiser, rank: int) -> int:
        """Channels come first around a convolution, and last elsewhere."""
        near = (*activation.readers, self.graph.producer.get(activation.source))
        kinds = {self.graph.nodes[index].op_type for index in near if index is not None}
        return 1 if rank > 2 and kinds & {"Conv", "ConvTranspose", "MaxPool"} else rank - 1

    def _without_quantisers(self, samples: Sequence[int]) -> list[Tensors]:
        missing = [index for index in samples if index not in self._unquantised]
        self._unquantised.update(self._run(dict.fromkeys(self.counted), missing))
        return [self._unquantised[index] for index in samples]

    def _as_it_is(self, samples: Sequence[int]) -> list[Tensors]:
        self._quantised.update(self._run({}, [i for i in samples if i not in self._quantised]))
        return [self._quantised[index] for index in samples]

    def _measured(self, plan: Plan, samples: Sequence[int], *, against_float: bool) -> list[Loss]:
        key = frozenset(plan.items())
        missing = [index for index in samples if (key, index, against_float) not in self._losses]
        wanted = self.expected(missing) if against_float else self._without_quantisers(missing)
        results: Iterator[tuple[int, Tensors]]
        if not plan:
            results = zip(missing, self._as_it_is(missing), strict=True)
        elif plan == dict.fromkeys(self.counted):
            results = zip(missing, self._without_quantisers(missing), strict=True)
        else:
            results = self._run(plan, missing)
        for expected, (index, actual) in zip(wanted, results, strict=True):
            if not expected:
                raise InconclusiveError("No output of the model is a tensor, so none was compared.")
            judge = self.limit.judge if against_float else None
            self._losses[key, index, against_float] = loss_of(expected, actual, judge)
        return [self._losses[key, index, against_float] for index in samples]

    def _run(
        self, plan: Plan, samples: Sequence[int], outputs: Sequence[str] = ()
    ) -> Iterator[tuple[int, Tensors]]:
        if samples:
            self.runs += 1
            model = self.variants.to_simulate(plan, outputs or self.graph.outputs)
            run = self._reference(model, self.variants.folder)
            yield from ((index, run(self.samples[index])) for index in samples)


def check_same_interface(graph: Graph, original: Graph) -> None:
    """Refuses a float model that cannot take the quantised model's samples, or give its outputs."""
    hint = "Give --float-model the file that was converted or quantised."
    inputs = paired_names(list(graph.inputs), list(original.inputs))
    outputs = paired_names(graph.outputs, original.outputs)
    if len(inputs) != len(original.inputs) or len(inputs) != len(graph.inputs) or not outputs:
        ours, theirs = (
            f"{', '.join(each.inputs) or 'nothing'} to {', '.join(each.outputs)}"
            for each in (graph, original)
        )
        raise InputError(f"The model goes from {ours}, and the float model from {theirs}.", hint)
    for name, twin in inputs.items():
        mine, other = dimensions(graph.inputs[name].type), dimensions(original.inputs[twin].type)
        if mine is None or other is None:
            continue
        sizes = zip(mine, other, strict=False)
        clash = any(a != b and isinstance(a, int) and isinstance(b, int) for a, b in sizes)
        if clash or len(mine) != len(other):
            raise InputError(
                f"The input '{name}' is {list(mine)}, and in the float model {list(other)}.", hint
            )


def as_input_of(graph: Graph, name: str, value: np.ndarray) -> np.ndarray:
    """A quantiser may have made the inputs FP16, or INT32. The reference widens floats itself."""
    dtype = numpy_type(graph.element_type(name))
    return value if is_float(dtype) and dtype.itemsize < 4 else value.astype(dtype, copy=False)
