"""The operators that are known to treat rows one by one, each with the shape that it gives."""

from __future__ import annotations

from collections.abc import Callable

from bisect_trt.fix.general.rows import moves
from bisect_trt.fix.general.rows.moves import broadcast, resized, without
from bisect_trt.fix.general.rows.step import Count, Sizes, Step, has_count, on_axes, row_axis
from bisect_trt.graph.elementwise import ELEMENTWISE
from bisect_trt.graph.site import require

_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare""".split()
_ON_A_BATCH = """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool
    GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool
    SpaceToDepth""".split()
_NORMALISATIONS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_SOFTMAX_ON_ONE_AXIS_FROM = 13


def _reduced(step: Step, shape: Sizes, axes: list[int]) -> Sizes:
    return resized(shape, axes, 1) if step.site.attribute("keepdims", 1) else without(shape, axes)


def _reduction(step: Step) -> Sizes:
    shape, axes = step.shape(0), step.setting("axes", 1)
    require(axes)
    return _reduced(step, shape, on_axes(axes, len(shape)))


def _arg_extreme(step: Step) -> Sizes:
    shape = step.shape(0)
    return _reduced(step, shape, [step.axis(len(shape), 0)])


def _along_one_axis(step: Step) -> Sizes:
    shape = step.shape(0)
    require(not isinstance(shape[step.axis(len(shape), -1)], Count))
    return shape


def _from_an_axis_on(step: Step, default: int = -1) -> Sizes:
    shape = step.shape(0)
    require(not has_count(shape[step.axis(len(shape), default) :]))
    return shape


def _softmax(step: Step) -> Sizes:
    if step.site.opset < _SOFTMAX_ON_ONE_AXIS_FROM:
        return _from_an_axis_on(step, 1)
    return _along_one_axis(step)


def _normalisation(step: Step) -> Sizes:
    _from_an_axis_on(step)
    return broadcast(step.shapes())


def _cumulative(step: Step) -> Sizes:
    shape = step.shape(0)
    require(row_axis(shape)[0] not in on_axes(step.setting("axis", 1), len(shape)))
    return shape


def _top_k(step: Step) -> Sizes:
    shape = step.shape(0)
    return resized(shape, [step.axis(len(shape), -1)])


def _quantiser(step: Step) -> Sizes:
    shape = step.shape(0)
    require(not step.site.attribute("block_size", 0))
    if step.shape_of(step.site.inputs[1]) not in ((), (1,)):
        require(row_axis(shape)[0] != step.axis(len(shape), 1))
    return shape


def _one_hot(step: Step) -> Sizes:
    shape = step.shape(0)
    axis = step.axis(len(shape) + 1, -1)
    return (*shape[:axis], None, *shape[axis:])


def _mat_mul(step: Step) -> Sizes:
    a, b = step.shapes()
    require(a and b and not has_count((a[-1], b[-2:][0])))
    return (*broadcast([a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:])


def _gemm(step: Step) -> Sizes:
    a, b, *bias = step.shapes()
    a = a[::-1] if step.site.attribute("transA", 0) else a
    b = b[::-1] if step.site.attribute("transB", 0) else b
    require(len(a) == len(b) == 2 and not has_count((a[1], b[0])))
    return broadcast([(a[0], b[1]), *bias])


def _einsum(step: Step) -> Sizes:
    given, arrow, result = step.site.attribute("equation").replace(" ", "").partition("->")
    terms, shapes = given.split(","), step.shapes()
    require(arrow and "." not in given and list(map(len, terms)) == list(map(len, shapes)))
    sizes: dict[str, Sizes] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            sizes[letter] = broadcast([sizes.get(letter, (1,)), (size,)])
    require(not any(has_count(size) for letter, size in sizes.items() if letter not in result))
    return tuple(sizes[letter][0] for letter in result)


def _on_a_batch(step: Step) -> Sizes:
    """Further results are running statistics, or indices that count through the whole batch."""
    require(not any(step.site.node.output[1:]) and not step.site.attribute("training_mode", 0))
    shape = step.shape(0)
    return resized(shape, range(1, len(shape)))


def _grid_sample(step: Step) -> Sizes:
    images, grid = step.shapes()
    require(not has_count((*images[1:], *grid[1:])))
    return (*broadcast([images[:1], grid[:1]]), *images[1:2], *grid[1:-1])


def _resize(step: Step) -> Sizes:
    shape = step.shape(0)
    axis, count = row_axis(shape)
    axes = on_axes(step.site.attribute("axes", range(len(shape))), len(shape))
    require(step.site.attribute("coordinate_transformation_mode") != "tf_crop_and_resize")
    if axis in axes and step.has(3):
        sizes = step.sizes(3)
        require(len(sizes) == len(axes) and count.matches(sizes[axes.index(axis)]))
        require(step.site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
        row_axis(sizes)
    elif axis in axes:
        scales = step.site.constant(step.site.optional_input(2) or step.site.inputs[1])
        require(scales is not None and scales.size == len(axes) and scales[axes.index(axis)] == 1)
    return resized(shape, set(axes) - {axis})


def _roi_align(step: Step) -> Sizes:
    boxes, images = step.shape(1), step.shape(2)
    require(not has_count(boxes[1:]))
    return (*broadcast([boxes[:1], images]), None, None, None)


# Every result of the node has the shape that its rule gives. An input that depends on the picks,
# and that the rule has not asked about, loses the rows.
RULES: dict[str, Callable[[Step], Sizes]] = {
    **dict.fromkeys(ELEMENTWISE, lambda step: broadcast(step.shapes())),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(_ON_A_BATCH, _on_a_batch),
    **dict.fromkeys(_NORMALISATIONS, _normalisation),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantiser),
    "CastLike": lambda step: step.shape(0),
    "Concat": moves.concat,
    "ConstantOfShape": lambda step: step.sizes(0),
    "CumSum": _cumulative,
    "Einsum": _einsum,
    "Expand": lambda step: broadcast([step.shape(0), step.sizes(1)]),
    "Flatten": moves.flatten,
    "Gather": moves.gather,
    "GatherElements": moves.gather_elements,
    "GatherND": moves.gather_nd,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "LpNormalization": _along_one_axis,
    "MatMul": _mat_mul,
    "OneHot": _one_hot,
    "Pad": moves.pad,
    "Reshape": moves.reshape,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Slice": moves.slice_,
    "Split": moves.split,
    "Squeeze": moves.squeeze,
    "Tile": moves.tile,
    "TopK": _top_k,
    "Transpose": moves.transpose,
    "Unsqueeze": moves.unsqueeze,
}
