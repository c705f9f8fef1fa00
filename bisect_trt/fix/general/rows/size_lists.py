"""Works out the short lists of sizes that exporters compute for a Reshape, Expand or Slice."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import numpy_helper

from bisect_trt.fix.general.rows.step import (
    INDEX_TYPES,
    LONGEST_LIST,
    Count,
    Size,
    Step,
    fixed,
    has_count,
    merged,
    on_axes,
)
from bisect_trt.graph.site import NotApplicableError, require


def worked_out(step: Step) -> np.ndarray | None:
    """The node's result, if it is such a list."""
    if (rule := _RULES.get(step.site.node.op_type)) is None:
        return None
    try:
        return np.asarray(rule(step), object)
    except NotApplicableError:
        step.heeded.clear()
        return None


def _vector(step: Step, position: int) -> np.ndarray:
    values = step.values(position)
    require(values.ndim == 1)
    return values


def _shape(step: Step) -> object:
    sizes = step.shape_of(step.site.inputs[0])
    return sizes[step.site.attribute("start") : step.site.attribute("end")]


def _cast(step: Step) -> object:
    require(step.site.attribute("to") in INDEX_TYPES)
    return step.values(0)


def _gather(step: Step) -> object:
    values, places = _vector(step, 0), step.values(1)
    return values[on_axes(fixed(places.flat), len(values))].reshape(places.shape)


def _slice(step: Step) -> object:
    values, strides = _vector(step, 0), step.setting("steps", 4) or [1]
    starts, ends = step.setting("starts", 1), step.setting("ends", 2)
    require(len(starts) == len(ends) == 1 and strides == [1])
    return values[starts[0] : ends[0]]


def _reshape(step: Step) -> object:
    values, rank = step.values(0), len(step.setting("shape", 1))
    require(rank == 1 or (rank == 0 and values.size == 1))
    return values.reshape([-1] * rank)


def _unsqueeze(step: Step) -> object:
    require(step.values(0).ndim == 0 and len(step.setting("axes", 1)) == 1)
    return step.values(0).reshape(1)


def _filled(step: Step) -> object:
    shape, value = fixed(step.sizes(0)), step.site.attribute("value")
    require(value is not None and value.data_type in INDEX_TYPES and not value.external_data)
    require(len(shape) == 1 and 0 <= shape[0] <= LONGEST_LIST)
    return [numpy_helper.to_array(value).item()] * shape[0]


def _for_each(compute: Callable[..., Size]) -> Callable[[Step], object]:
    def rule(step: Step) -> object:
        operands = [step.values(position) for position in range(len(step.site.inputs))]
        require(len({each.size for each in operands} - {1}) <= 1)
        return np.frompyfunc(compute, len(operands), 1)(*operands)

    return rule


def _times(one: Size, other: Size) -> Size:
    if isinstance(other, Count):
        one, other = other, one
    require(not isinstance(one, Count) or not isinstance(other, int) or other > 0)
    return merged((one, other))


def _equal(one: Size, other: Size) -> Size:
    """PyTorch's `expand` looks for a size of -1."""
    if isinstance(one, Count):
        require(isinstance(other, int) and other < 0)
        return False
    require(not isinstance(other, Count))
    return None if one is None or other is None else one == other


def _where(condition: Size, one: Size, other: Size) -> Size:
    if condition is None:
        require(not has_count((one, other)))
        return None
    return one if condition else other


_RULES: dict[str, Callable[[Step], object]] = {
    "Cast": _cast,
    "Concat": lambda step: [s for at in range(len(step.site.inputs)) for s in _vector(step, at)],
    "ConstantOfShape": _filled,
    "Equal": _for_each(_equal),
    "Gather": _gather,
    "Identity": lambda step: step.values(0),
    "Mul": _for_each(_times),
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda step: merged(step.shape_of(step.site.inputs[0])),
    "Slice": _slice,
    "Squeeze": lambda step: step.values(0).squeeze(),
    "Unsqueeze": _unsqueeze,
    "Where": _for_each(_where),
}
