"""The place of one node in a graph, and the means to build what replaces it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bisect_trt.graph.types import LOW_FLOATS, numpy_type

Dimensions = tuple[int | str, ...]
# A tensor's element type and the sizes that always hold. Zero and None where they are unknown.
Describe = Callable[[str], tuple[int, Dimensions | None]]
Results = str | Sequence[str]  # A tensor for each of a node's outputs, in order.
_AXES_AS_INPUT_FROM = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
_OTHER_AXES_AS_INPUT_FROM = 18


class NotApplicableError(Exception):
    """This form of the node is beyond the rewrite."""


class Site:
    """`fresh` turns a wish into a name that nothing in the model has."""

    def __init__(
        self,
        node: onnx.NodeProto,
        opset: int,
        describe: Describe,
        fresh: Callable[[str], str],
        constant: Callable[[str], np.ndarray | None],
    ) -> None:
        self.node = node
        self.opset = opset
        self.inputs = list(node.input)
        self.nodes: list[onnx.NodeProto] = []
        self.float32_nodes: list[str] = []  # Not to be lowered by --fp16 or --bf16.
        self._describe = describe
        self._fresh = fresh
        self.constant = constant  # A tensor's value, if it is a weight or a Constant's.
        self._in_float32 = False

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        value = next(found, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def optional_input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def has_output(self, position: int) -> bool:
        return any(self.node.output[position : position + 1])

    def require_only(self, *understood: str, **defaults: Any) -> None:
        """Declines any other attribute, and any of `defaults` that has another value."""
        for name in {attribute.name for attribute in self.node.attribute} - set(understood):
            require(name in defaults and self.attribute(name) == defaults[name])

    def element_type(self, tensor: str) -> int:
        element = self._describe(tensor)[0]
        require(element)
        return element

    def dimensions(self, tensor: str) -> Dimensions:
        dims = self._describe(tensor)[1]
        if dims is None:
            raise NotApplicableError
        return dims

    def rank(self, tensor: str) -> int:
        return len(self.dimensions(tensor))

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh(f"{self.node.name}/{op_type}")
        output = self._fresh(f"{name}_output")
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        if self._in_float32:
            self.float32_nodes.append(name)
        return output

    def op_with(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        """For an operator with several outputs."""
        first = self.op(op_type, *inputs, **attributes)
        self.nodes[-1].output.extend(self._fresh(first) for _ in range(count - 1))
        return list(self.nodes[-1].output)

    def number(self, value: float, element: int = TensorProto.FLOAT) -> str:
        array = np.asarray(value).astype(numpy_type(element))
        return self.op("Constant", value=numpy_helper.from_array(array))

    def integers(self, values: int | Sequence[int]) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def along(self, op_type: str, tensor: str, axes: Sequence[int], **attributes: Any) -> str:
        """For the operators whose axes were an attribute, and became an input."""
        if self.opset >= _AXES_AS_INPUT_FROM.get(op_type, _OTHER_AXES_AS_INPUT_FROM):
            return self.op(op_type, tensor, self.integers(axes), **attributes)
        return self.op(op_type, tensor, axes=list(axes), **attributes)

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        before, self._in_float32 = self._in_float32, True
        yield
        self._in_float32 = before

    def body(
        self, inputs: Sequence[tuple[int, int]], build: Callable[..., Sequence[tuple[str, int]]]
    ) -> onnx.GraphProto:
        """A Loop's body, from its inputs' types and ranks. `build` gives results with types."""
        names = [self._fresh(f"{self.node.name}/carried") for _ in inputs]
        first, first_wide = len(self.nodes), len(self.float32_nodes)
        results = build(*names)
        nodes = self.nodes[first:]
        del self.nodes[first:], self.float32_nodes[first_wide:]
        info = helper.make_tensor_value_info
        return helper.make_graph(
            nodes,
            self._fresh(f"{self.node.name}/body"),
            [info(n, kind, [None] * rank) for n, (kind, rank) in zip(names, inputs, strict=True)],
            [info(name, kind, None) for name, kind in results],
        )

    def widened(self, tensor: str) -> str:
        element = self.element_type(tensor)
        require(element in LOW_FLOATS or element == TensorProto.FLOAT)
        return self.op("Cast", tensor, to=TensorProto.FLOAT) if element in LOW_FLOATS else tensor

    def narrowed(self, tensor: str, like: str) -> str:
        element = self.element_type(like)
        return self.op("Cast", tensor, to=element) if element in LOW_FLOATS else tensor


def require(condition: object) -> None:
    if not condition:
        raise NotApplicableError
