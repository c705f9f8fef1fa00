"""Nodes whose result ONNX leaves open on some input, so that two right engines may differ."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection

from bisect_trt.graph.types import numpy_type
from bisect_trt.inputs.indices import has_repeats, is_plain_scatter
from bisect_trt.numerics.rounding import is_float
from bisect_trt.trial import Trial

# Operators whose result's shape hangs on values: those of their operands from this position on.
SIZED_BY_VALUES = {
    **dict.fromkeys("ConstantOfShape If Loop NonMaxSuppression NonZero Range Unique".split(), 0),
    **dict.fromkeys(
        "Compress Expand OneHot Pad Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze".split(),
        1,
    ),
}


# These pick by the data, and may well pick nothing.
_MAY_PICK_NOTHING = frozenset("Compress If Loop NonMaxSuppression NonZero Unique".split())
# These are made of comparisons, which can pass NaN on or drop it, as CUDA's fmaxf does.
_COMPARING = frozenset(
    """ArgMax ArgMin Celu Clip Elu GlobalMaxPool HardSigmoid HardSwish Hardmax LeakyRelu Max MaxPool
    Min NonMaxSuppression PRelu QuantizeLinear ReduceMax ReduceMin Relu Selu Shrink Sign
    ThresholdedRelu TopK""".split()
)


class Open(enum.Enum):
    NAN = "reads NaN"
    REPEATED_INDICES = "writes to one place twice"
    NO_SIZE = "is given a size of 0"


def left_open(trial: Trial, nodes: Collection[int] | None = None) -> dict[int, Open]:
    """Among these nodes, or else all that lead to an output."""
    graph, facts, found = trial.graph, trial.expected.facts, {}
    for index in sorted(_live(trial) if nodes is None else nodes):
        read = [facts[name] for name in graph.reads[index] if name in facts]
        if _is_open_on_nan(trial, index) and any(fact.nans for fact in read):
            found[index] = Open.NAN
        elif _scatters_twice(trial, index):
            found[index] = Open.REPEATED_INDICES
        elif _is_emptied_by_values(trial, index):
            found[index] = Open.NO_SIZE
    return found


def only_nan(trial: Trial) -> str | None:
    """An output that is NaN throughout, or such a tensor from which a label or a bound is taken."""
    graph, facts = trial.graph, trial.expected.facts
    if not any(fact.nans for fact in facts.values()):
        return None
    hiding = [index for index in _live(trial) if _is_open_on_nan(trial, index)]
    for name in (*trial.outputs, *graph.read_by(hiding)):
        if name in facts and 0 < facts[name].nans == math.prod(facts[name].shape):
            return name
    return None


def _live(trial: Trial) -> set[int]:
    return trial.graph.ancestors(trial.outputs, trial.given) - trial.graph.derived


def _is_open_on_nan(trial: Trial, index: int) -> bool:
    graph = trial.graph
    if graph.nodes[index].op_type != "Cast":
        return graph.nodes[index].op_type in _COMPARING
    made = graph.element_type(graph.writes[index][0])
    return bool(made) and not is_float(numpy_type(made))


def _scatters_twice(trial: Trial, index: int) -> bool:
    """Indices that follow from the weights alone are the model's own, whatever the input."""
    node = trial.graph.nodes[index]
    if not is_plain_scatter(node) or trial.graph.is_derived(node.input[1]):
        return False
    data = trial.expected.facts.get(node.input[0])
    shape = data.shape if data else ()
    if node.input[0] in trial.graph.initializers:
        shape = tuple(trial.graph.initializers[node.input[0]].dims)
    indices = trial.expected.values([node.input[1]]).get(node.input[1])
    return bool(shape) and indices is not None and has_repeats(node, indices, shape)


def _is_emptied_by_values(trial: Trial, index: int) -> bool:
    graph, facts = trial.graph, trial.expected.facts
    op_type, reads = graph.nodes[index].op_type, graph.reads[index]
    if op_type not in SIZED_BY_VALUES or op_type in _MAY_PICK_NOTHING:
        return False
    if all(map(graph.is_derived, reads[SIZED_BY_VALUES[op_type] :])):
        return False

    def is_empty(name: str) -> bool:
        return name in facts and 0 in facts[name].shape

    return any(map(is_empty, graph.writes[index])) and not any(map(is_empty, reads))
