"""What the float model has in place of each quantiser. Names only ever break a tie.

Both graphs are walked from their inputs. A node's twin is the nearest float node of its kind that
reads the twins of its inputs. A weight confirms the match, since its twin must give the same codes,
and it lets the walk go on where a quantiser has fused or added nodes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bisect_trt.graph.index import Graph
from bisect_trt.numerics.rounding import is_float
from bisect_trt.quantisation.constants import constant
from bisect_trt.quantisation.quantisers import LAYERS, Quantiser, attribute

Load = Callable[[], np.ndarray]
Bounds = tuple[float, float]
_MOST_FOLDED = 4  # Nodes in a row that a quantiser folds away: a bias, a norm, a Relu and a Cast.
_SAMPLED = 1024
# GPTQ and the like round a few weights further than to the next code. An unrelated weight has
# under a third within that, even in INT4.
_SHARE_WITHIN_A_STEP = 0.9
_FITTED = 2.0  # Fitted factors always fit a little better, so they must halve the misfit.


@dataclass(frozen=True, eq=False)
class Twins:
    nodes: Mapping[int, int] = field(default_factory=dict)  # From the quantised graph's index.
    weights: Mapping[Quantiser, Load] = field(default_factory=dict)  # For those stored as codes.
    # The Relu or Clip that a quantiser's range stands in for. None if it is known to have none.
    folded: Mapping[Quantiser, Bounds | None] = field(default_factory=dict)


def match(graph: Graph, quantisers: Sequence[Quantiser], original: Graph) -> Twins:
    walk = _Walk(graph, quantisers, original)
    for index in range(len(graph.nodes)):
        if index not in graph.derived:
            walk.visit(index)
    walk.find_stray_weights()
    from_zero = [q for q in quantisers if q.grid.starts_at_zero and q.source in walk.tensors]
    return Twins(walk.nodes, walk.weights, {q: walk.folded_after(q.source) for q in from_zero})


def paired_names(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """Inputs or outputs: by name where the float model has all of ours, else by position."""
    if set(ours) <= set(theirs):
        return {name: name for name in ours}
    return dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}


class _Walk:
    def __init__(self, graph: Graph, quantisers: Sequence[Quantiser], original: Graph) -> None:
        self.graph, self.original = graph, original
        self.tensors = paired_names(list(graph.inputs), list(original.inputs))
        self.nodes: dict[int, int] = {}
        self.weights: dict[Quantiser, Load] = {}
        self._taken: set[int] = set()
        self._read_by: dict[int, list[_Codes]] = defaultdict(list)
        for quantiser in quantisers:
            if quantiser.is_weight and (codes := _Codes.of(graph, quantiser)):
                for reader in quantiser.readers:
                    self._read_by[reader].append(codes)

    def visit(self, index: int) -> None:
        graph, node = self.graph, self.graph.nodes[index]
        known = [self.tensors[name] for name in graph.reads[index] if name in self.tensors]
        near = [i for i in self._near(known) if _kind(self.original, i) == _kind(graph, index)]
        near.sort(
            key=lambda i: (
                i in self._taken,
                -len(set(known).intersection(self.original.reads[i])),
                self.original.nodes[i].name != node.name,
            )
        )
        twin = None
        for codes in sorted(self._read_by[index], key=lambda each: -each.values.size):
            found = self._weight(codes, near if twin is None else [twin], _kind(graph, index))
            if found and codes.quantiser.is_stored:
                self.weights.setdefault(codes.quantiser, found[1])
            if found and twin is None and _kind(self.original, found[0]) == _kind(graph, index):
                twin = found[0]
        if twin is None and near and near[0] not in self._taken:
            twin = near[0]
        if twin is not None:
            self.nodes[index] = twin
            self._taken.add(twin)
            self.tensors.update(zip(graph.writes[index], self.original.writes[twin], strict=False))
        elif known:  # A pair, or another node that the quantiser added.
            self.tensors.update(dict.fromkeys(graph.writes[index], known[0]))

    def find_stray_weights(self) -> None:
        """Those that only other constants read, such as a table of positions."""
        original, every = self.original, (each for own in self._read_by.values() for each in own)
        for codes in dict.fromkeys(every):
            if codes.quantiser.is_stored and codes.quantiser not in self.weights:
                loads = (load for i in sorted(original.derived) for load in self._forms(i, codes))
                fits = [(fit, load) for load in loads if (fit := codes.misfit(load())) is not None]
                if fits:
                    self.weights[codes.quantiser] = codes.shaped(min(fits, key=lambda f: f[0])[1])

    def folded_after(self, source: str) -> Bounds | None:
        original, name = self.original, self.tensors[source]
        for _ in range(_MOST_FOLDED):
            readers = original.consumers.get(name, [])
            if len(readers) != 1 or readers[0] in self._taken:
                break
            node = original.nodes[readers[0]]
            if node.op_type == "Relu":
                return 0.0, np.inf
            if node.op_type == "Clip":
                given = [constant(original, read) for read in (*node.input[1:], "", "")[:2]]
                stated = attribute(node, "min", -np.inf), attribute(node, "max", np.inf)
                low, high = (
                    b if a is None else a.item() for a, b in zip(given, stated, strict=True)
                )
                return float(low), float(high)
            name = node.output[0]
        return None

    def _near(self, tensors: Sequence[str]) -> list[int]:
        """The readers of these float tensors, and then those behind nodes that may be folded."""
        original, found = self.original, []
        for _ in range(_MOST_FOLDED + 1):
            readers = [i for name in tensors for i in original.consumers.get(name, ())]
            readers = [i for i in dict.fromkeys(readers) if i not in original.derived]
            found += readers
            tensors = [
                name
                for i in readers
                if original.nodes[i].op_type not in LAYERS
                and sum(not original.is_derived(read) for read in original.reads[i]) == 1
                for name in original.writes[i]
            ]
        return found

    def _weight(self, codes: _Codes, near: Sequence[int], kind: str) -> tuple[int, Load] | None:
        """The float node that reads this weight's twin, and the twin's values."""
        original = self.original
        kinds = {kind, "Add"} if codes.quantiser.is_bias else {kind}  # A Gemm takes in its Add.
        anywhere = (i for i in range(len(original.nodes)) if _kind(original, i) in kinds)
        exact, fitted = [(self._forms, 1.0), (self._divided, 1.0)], [(self._smoothed, _FITTED)]
        # Steps of four bits are so wide that a weight can pass for its own smoothed form.
        first = exact + fitted if codes.quantiser.grid.bits < 8 else exact
        for nodes, ways in ((near, first), (anywhere, exact), (near, fitted)):
            scored = [
                (misfit * handicap, index in self._taken, order, index, load)
                for order, index in enumerate(nodes)
                for forms, handicap in ways
                for load in forms(index, codes)
                if (misfit := codes.misfit(load())) is not None
            ]
            if scored:
                *_, index, load = min(scored, key=lambda each: each[:3])
                return index, codes.shaped(load)
        return None

    def _forms(self, index: int, codes: _Codes) -> Iterator[Load]:
        """Each constant of the node that has the right size, as a quantiser may lay it out."""
        original = self.original
        for name in original.reads[index]:
            value = constant(original, name)
            if value is not None and value.size == codes.values.size and is_float(value.dtype):
                yield lambda name=name: constant(original, name)  # type: ignore[misc,return-value]
                if value.ndim == 2:
                    yield lambda name=name: constant(original, name).T  # type: ignore[misc,union-attr]
        for folded in _with_batch_norm(original, index, codes.values.size):
            yield folded.view

    def _divided(self, index: int, codes: _Codes) -> Iterator[Load]:
        """AWQ and SmoothQuant multiply a layer's input by factors, and divide its weight."""
        factors = _input_factors(self.graph, codes.quantiser)
        if factors is None or codes.values.ndim != 2:
            return
        for load in map(codes.shaped, self._forms(index, codes)):
            for axis, size in enumerate(codes.values.shape):
                if size == factors.size:
                    along = np.expand_dims(factors, 1 - axis)
                    yield lambda load=load, along=along: load() / along  # type: ignore[misc]

    def _smoothed(self, index: int, codes: _Codes) -> Iterator[Load]:
        """Where such factors were folded into an earlier node, least squares gets them back."""
        if codes.values.ndim != 2:
            return
        for load in map(codes.shaped, self._forms(index, codes)):
            for axis in (0, 1):

                def scaled(load: Load = load, axis: int = axis) -> np.ndarray:
                    value, held = load(), codes.round_trip()
                    power = np.square(value).sum(axis, keepdims=True)
                    return value * (value * held).sum(axis, keepdims=True) / power.clip(1e-30)

                if codes.values.shape[axis] >= 16:  # A factor would fit any few values.
                    yield scaled


@dataclass(frozen=True, eq=False)
class _Codes:
    """A quantised weight, and the few elements by which its twin is recognised."""

    quantiser: Quantiser
    values: np.ndarray  # Codes, or the float values where the model still holds them.
    picked: np.ndarray

    @staticmethod
    def of(graph: Graph, quantiser: Quantiser) -> _Codes | None:
        values = constant(graph, quantiser.source)
        if values is None or not values.size:
            return None
        picked = np.arange(values.size)
        if values.size > _SAMPLED:
            picked = np.random.default_rng(0).integers(values.size, size=_SAMPLED)
        return _Codes(quantiser, values, picked)

    def round_trip(self) -> np.ndarray:
        grid = self.quantiser.grid
        return (
            grid.restore(self.values) if self.quantiser.is_stored else grid.round_trip(self.values)
        )

    def shaped(self, load: Load) -> Load:
        shape = self.values.shape
        return lambda: load().astype(np.float32, copy=False).reshape(shape)

    def misfit(self, other: np.ndarray) -> float | None:
        """None unless `other`, quantised, gives about these codes."""
        values = np.atleast_1d(self.values)
        where = np.unravel_index(self.picked, values.shape)
        grid, theirs = self.quantiser.grid.at(where), other.flat[self.picked].astype(np.float32)
        ours = (
            grid.restore(values[where])
            if self.quantiser.is_stored
            else grid.round_trip(values[where])
        )
        slack = 1.01 * grid.step_at(ours) + 1e-3 * np.abs(ours)  # The second for FP16 scales.
        with np.errstate(all="ignore"):
            if np.mean(np.abs(grid.round_trip(theirs) - ours) <= slack) < _SHARE_WITHIN_A_STEP:
                return None
            # A larger value would be clipped to the same code, so the values decide between two.
            apart = np.mean(grid.round_trip(theirs) != ours)
            return float(apart + np.abs(theirs - ours).sum() / (np.abs(ours) + slack).sum())


def _input_factors(graph: Graph, weight: Quantiser) -> np.ndarray | None:
    """The constant that the other operand of a weight's layer was last multiplied by."""
    index = graph.producer.get(graph.nodes[weight.layers[0]].input[0]) if weight.layers else None
    while index is not None and (index in graph.quantizers or graph.nodes[index].op_type == "Cast"):
        index = graph.producer.get(graph.nodes[index].input[0])
    if index is None or graph.nodes[index].op_type != "Mul":
        return None
    known = (constant(graph, name) for name in graph.nodes[index].input)
    return next((v.astype(np.float32).ravel() for v in known if v is not None and v.all()), None)


def _kind(graph: Graph, index: int) -> str:
    op_type = graph.nodes[index].op_type
    return "MatMul" if op_type == "Gemm" else op_type


def _with_batch_norm(graph: Graph, index: int, size: int) -> Iterator[np.ndarray]:
    """A convolution's weight or bias of this size, with the batch norm after it folded in."""
    node, readers = graph.nodes[index], graph.readers(index)
    if node.op_type != "Conv" or len(readers) != 1:
        return
    norm = graph.nodes[readers[0]]
    if norm.op_type != "BatchNormalization":
        return
    read = [constant(graph, name) for name in (*norm.input[1:], *node.input[1:]) if name]
    known = [value for value in read if value is not None]
    if len(known) < len(read) or size not in (known[0].size, known[4].size):
        return
    gain, shift, mean, variance, weight, *bias = (value.astype(np.float32) for value in known)
    factor = gain / np.sqrt(variance + np.float32(attribute(norm, "epsilon", 1e-5)))
    if size == weight.size:
        yield weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
    if size == gain.size:
        yield (sum(bias) - mean) * factor + shift
