"""Runs a node that reads a stored weight: a product slice by slice, and a Gather on its rows."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx

from bisect_trt.engines.keys import tensors_digest
from bisect_trt.engines.reference.kernels import Kernel
from bisect_trt.engines.reference.stored import LazyWeight, loaded, threads
from bisect_trt.graph.index import reads_of
from bisect_trt.graph.types import is_standard

# As `Kernels.run` answers: the results, their kernel, and whether that is ONNX's evaluator.
Answer = tuple[list[Any], Kernel, bool]
Run = Callable[[Sequence[Any]], Answer]
Product = Callable[[Sequence[Any]], np.ndarray]

# The slices follow from the shapes alone, so that every machine gets the same values.
_SLICE_ELEMENTS = 1 << 20
_FEWEST_SLICES = 8
_FEWEST_COLUMNS = 128  # ONNX Runtime multiplies so many at a time.


class Remembered:
    """The results of products with stored weights, by what went into them.

    Most passes differ from an earlier one in a few nodes only, and products are most of the work.
    """

    def __init__(self) -> None:
        self.room = 0  # In bytes. The result that has gone unused for longest makes way.
        self._results: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self._size = 0

    def result(
        self, node: onnx.NodeProto, values: Sequence[Any], compute: Product, *, perturbed: bool
    ) -> np.ndarray:
        """That of a `perturbed` run is less often wanted again, and so takes only spare room."""
        if not self.room:
            return compute(values)
        attributes = [attribute.SerializeToString() for attribute in node.attribute]
        key = (node.op_type, *attributes, *map(_key_of, values))
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        result = compute(values)
        if result.nbytes <= self.room // 4:
            result.flags.writeable = False
            self._results[key] = result
            self._results.move_to_end(key, last=not perturbed)
            self._size += result.nbytes
        while self._size > self.room:
            self._size -= self._results.popitem(last=False)[1].nbytes
        return result


def weight_of(node: onnx.NodeProto) -> str | None:
    """The input that this node can read part by part, if it is a stored weight."""
    if not is_standard(node) or len(reads_of(node)) != len(node.input) or len(node.input) < 2:
        return None
    if node.op_type == "Gather" and not _attribute(node, "axis"):
        return node.input[0]
    if node.op_type in ("MatMul", "Gemm") and not _attribute(node, "transA"):
        return node.input[1]
    return None


def run_on_stored(
    node: onnx.NodeProto, values: Sequence[Any], run: Run, remembered: Remembered, *, on_cpu: bool
) -> Answer:
    """`run` takes arrays only. The kernel that is given back takes the stored weight too."""
    if node.op_type == "Gather":
        return _through(_rows_only, run, values)
    if not (on_cpu and _suits_slices(node, values)):
        return _through(lambda given: list(map(loaded, given)), run, values)

    # On so little, ONNX Runtime gets no threads of its own, and each slice can have one of ours.
    _, on_one_slice, substituted = run([np.zeros((1,) * len(v.shape), np.float32) for v in values])

    def product(given: Sequence[Any]) -> np.ndarray:
        if given[1].is_usable_as_it_lies:
            return run(list(map(loaded, given)))[0][0]
        columns = given[1].shape[1 - _attribute(node, "transB")]
        rows = np.ascontiguousarray(given[0])
        result = np.empty((*rows.shape[:-1], columns), np.float32)

        def compute(part: slice) -> None:
            (result[..., part],) = on_one_slice(_sliced(node, [rows, *given[1:]], part))

        list(threads("slices").map(compute, _slices(rows.shape[-1], columns)))
        return result

    def kernel(given: Sequence[Any]) -> list[Any]:
        return [remembered.result(node, given, product, perturbed=True)]

    return [remembered.result(node, values, product, perturbed=False)], kernel, substituted


def _key_of(value: LazyWeight | np.ndarray) -> Hashable:
    if isinstance(value, LazyWeight):
        return value.source, value.steps
    return tensors_digest({"": value})


def _through(
    prepare: Callable[[Sequence[Any]], list[Any]], run: Run, values: Sequence[Any]
) -> Answer:
    results, kernel, substituted = run(prepare(values))
    return results, lambda given: kernel(prepare(given)), substituted


def _rows_only(values: Sequence[Any]) -> list[Any]:
    """A table of just the rows that are asked for. Bad indices get the kernel's own error."""
    table, indices = values
    count = table.shape[0]
    are_numbers = isinstance(indices, np.ndarray) and indices.dtype.kind == "i" and indices.size
    if not (are_numbers and -count <= indices.min() and indices.max() < count):
        return [loaded(table), indices]
    rows, places = np.unique(indices.astype(np.int64) % count, return_inverse=True)
    return [table[rows], places.reshape(indices.shape).astype(indices.dtype)]


def _suits_slices(node: onnx.NodeProto, values: Sequence[Any]) -> bool:
    """The product is valid, and its weight is the larger operand."""
    rows, weight, *bias = values
    if not all(isinstance(each, np.ndarray) and each.dtype == np.float32 for each in (rows, *bias)):
        return False
    terms, columns = weight.shape[::-1] if _attribute(node, "transB") else weight.shape
    if rows.shape[-1:] != (terms,) or not 0 < rows.size <= weight.size:
        return False
    if node.op_type == "MatMul":
        return not bias
    return rows.ndim == 2 and all(each.shape in ((columns,), (1, columns)) for each in bias)


def _slices(terms: int, columns: int) -> list[slice]:
    width = min(_SLICE_ELEMENTS // terms, columns // _FEWEST_SLICES)
    width = max(width - width % _FEWEST_COLUMNS, _FEWEST_COLUMNS)
    return [slice(start, start + width) for start in range(0, columns, width)]


def _sliced(node: onnx.NodeProto, values: Sequence[Any], part: slice) -> list[np.ndarray]:
    """What gives these columns of the result."""
    rows, weight, *bias = values
    columns = weight[part] if _attribute(node, "transB") else weight[:, part]
    return [rows, columns, *(each[..., part] for each in bias)]


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((int(bool(each.i)) for each in node.attribute if each.name == name), 0)
