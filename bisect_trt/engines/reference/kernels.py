"""Runs one node on ONNX Runtime, or on ONNX's own evaluator where ORT has no kernel."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from bisect_trt.engines.capacity import cores
from bisect_trt.engines.reference import modelopt
from bisect_trt.errors import UnfitError, first_line
from bisect_trt.graph.index import bodies, reads_of
from bisect_trt.graph.types import onnx_type, onnx_type_in
from bisect_trt.numerics.evaluation import Gap

Kernel = Callable[[Sequence[Any]], list[Any]]
_THREADED_FROM_ELEMENTS = 1 << 16
_MOST_THREADS = 8  # Each session has a pool of its own, and wakes all of it for every node.
_CUDA = "CUDAExecutionProvider"
# What an operator raises. Only its words tell bad inputs from its own limits.
_REFUSALS = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException)
_NO_MEMORY = re.compile(r"bad_alloc|bad allocation|Failed to allocate|out of memory")
_KERNELS_LIMIT = re.compile(r"support|implement", re.IGNORECASE)


class NoResultError(Exception):
    def __init__(self, gap: Gap) -> None:
        super().__init__(gap.reason)
        self.gap = gap


class _SingleNode:
    """One node with its names taken out, and the values that it is about to be given."""

    def __init__(
        self,
        node: onnx.NodeProto,
        values: Sequence[Any],
        model: onnx.ModelProto,
        types: Mapping[str, onnx.TypeProto],
    ) -> None:
        self.node, self.names = _anonymous(node)
        self.is_large = any(getattr(each, "size", 0) >= _THREADED_FROM_ELEMENTS for each in values)
        self.opsets = tuple((entry.domain, entry.version) for entry in model.opset_import)
        self._reads, self._values = reads_of(node), values
        self._model, self._types = model, types

    def input_types(self, *, sized: bool) -> tuple[bytes, ...]:
        pairs = zip(self._reads, self._values, strict=True)
        return tuple(_describe(value, self._types.get(name), sized=sized) for name, value in pairs)

    def as_model(self, input_types: tuple[bytes, ...]) -> onnx.ModelProto:
        inputs = [
            onnx.ValueInfoProto(name=name, type=onnx.TypeProto.FromString(value_type))
            for name, value_type in zip(self.names, input_types, strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.node.output if name]
        graph = helper.make_graph([self.node], "node", inputs, outputs)
        return onnx.ModelProto(
            ir_version=self._model.ir_version, opset_import=self._model.opset_import, graph=graph
        )


class Kernels:
    """Nodes that differ only in names, weights or sizes share one session."""

    def __init__(self, device: str = "cpu") -> None:
        self.providers: list[Any] = ["CPUExecutionProvider"]
        self._sessions: dict[tuple[Any, ...], Kernel | Exception] = {}
        ort.set_default_logger_severity(4)
        if device == "cuda":
            self._use_cuda()

    def run(
        self,
        node: onnx.NodeProto,
        values: Sequence[Any],
        model: onnx.ModelProto,
        types: Mapping[str, onnx.TypeProto],
        *,
        may_substitute: bool = True,
    ) -> tuple[list[Any], Kernel, bool]:
        """The results, the kernel that gave them, and whether that is ONNX's evaluator."""
        if own := modelopt.kernel_of(node):
            try:
                return own(values), own, False
            except (ValueError, IndexError) as error:
                raise NoResultError(Gap(first_line(error), invalid=False)) from error
        single = _SingleNode(node, values, model, types)
        kernel = _known_wrong(node, values) or self._kernel(single, sized=False)
        # Some operators load only with known sizes, such as the length of a Resize's `sizes`.
        if isinstance(kernel, _REFUSALS):
            kernel = self._kernel(single, sized=True)
        if isinstance(kernel, Exception):
            gap = Gap(_reason(kernel), invalid=False)
        else:
            try:
                return kernel(values), kernel, False
            except MemoryError:
                raise
            except Exception as error:
                gap = _gap(error)
        if not may_substitute:
            raise NoResultError(gap)
        try:
            kernel = _evaluator(single.as_model(single.input_types(sized=False)), single.names)
            return kernel(values), kernel, True
        except Exception as error:
            raise NoResultError(gap) from error

    def result_types(self, model: bytes) -> list[int]:
        """The element types of a model's outputs. None are known if ORT cannot load it."""
        try:
            session = self._load(model, large=False)
        except Exception:
            return []
        return [onnx_type_in(value.type) for value in session.get_outputs()]

    def _kernel(self, single: _SingleNode, *, sized: bool) -> Kernel | Exception:
        types, large = single.input_types(sized=sized), single.is_large
        key = (single.node.SerializeToString(), types, large, single.opsets)
        if key not in self._sessions:
            try:
                self._sessions[key] = self._session(
                    single.as_model(types), single.names, large=large
                )
            except Exception as error:  # ORT's error types share no base class.
                self._sessions[key] = error
        return self._sessions[key]

    def _load(self, model: bytes, *, large: bool) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads = min(cores(), _MOST_THREADS) if large else 1
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return ort.InferenceSession(model, options, self.providers, enable_fallback=False)

    def _session(self, model: onnx.ModelProto, names: list[str], *, large: bool) -> Kernel:
        session = self._load(model.SerializeToString(), large=large)
        if _CUDA in str(self.providers) and _CUDA not in session.get_providers():
            raise RuntimeError("ONNX Runtime fell back to the CPU")
        for value in (*session.get_inputs(), *session.get_outputs()):
            if any(word in value.type for word in ("float8", "float4", "int4", "int2")):
                raise NotImplementedError(f"{value.type} cannot cross ONNX Runtime's Python API")

        def kernel(values: Sequence[Any]) -> list[Any]:
            return session.run(None, dict(zip(names, values, strict=True)))

        return kernel

    def _use_cuda(self) -> None:
        with contextlib.suppress(AttributeError):
            ort.preload_dlls()
        # Each session has an arena of its own, so none may grow ahead of need.
        settings = {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"}
        self.providers.insert(0, (_CUDA, settings))
        probe = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
        )
        try:
            self._session(probe, ["x"], large=False)([np.ones(1, np.float32)])
        except Exception as error:
            raise UnfitError(
                f"ONNX Runtime cannot use CUDA here: {first_line(error)}.",
                "--reference cpu needs no GPU.",
            ) from error


def _known_wrong(node: onnx.NodeProto, values: Sequence[Any]) -> Exception | None:
    """ONNX Runtime 1.30 reads past the end of a complex signal."""
    if node.op_type == "STFT" and np.shape(values[0])[2:] == (2,):
        return NotImplementedError("ONNX Runtime's STFT is not trusted with a complex signal")
    return None


def _anonymous(node: onnx.NodeProto) -> tuple[onnx.NodeProto, list[str]]:
    alone = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    # A body refers to outer tensors by name, so those names have to stay.
    keep = any(bodies(node))
    names = {name: name if keep else f"in{i}" for i, name in enumerate(reads_of(node))}
    alone.input.extend(names.get(name, "") for name in node.input)
    alone.output.extend(
        name if keep or not name else f"out{i}" for i, name in enumerate(node.output)
    )
    return alone, list(names.values())


def _describe(value: Any, declared: onnx.TypeProto | None, *, sized: bool) -> bytes:
    if declared is not None and declared.HasField("optional_type"):
        described = declared
    elif isinstance(value, np.ndarray):
        # Operators tell an omitted input from a given one by its being empty.
        dims = tuple(size if sized or not size else None for size in value.shape)
        described = _tensor_type(value.dtype, dims)
    elif isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        element = helper.make_tensor_type_proto(onnx_type(value[0].dtype), None)
        described = helper.make_sequence_type_proto(element)
    else:
        described = declared or onnx.TypeProto()
    return described.SerializeToString()


@functools.cache
def _tensor_type(dtype: np.dtype, dims: tuple[int | None, ...]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(onnx_type(dtype), dims)


def _evaluator(model: onnx.ModelProto, names: list[str]) -> Kernel:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def kernel(values: Sequence[Any]) -> list[Any]:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            results = evaluator.run(None, dict(zip(names, values, strict=True)))
        return [np.asarray(r) if isinstance(r, np.generic) else r for r in results]

    return kernel


def _gap(error: Exception) -> Gap:
    """Any error but a kernel's refusal, such as the binding's, says nothing of the model."""
    reason = _reason(error)
    if not isinstance(error, _REFUSALS):
        return Gap(reason, invalid=False)
    if _NO_MEMORY.search(_said(error)):
        raise MemoryError(first_line(error)) from error
    return Gap(reason, invalid=not _KERNELS_LIMIT.search(_said(error)))


def _said(error: Exception) -> str:
    """The kernel's own words, without the names of the nodes that lead to it."""
    return str(error).rpartition("Status Message: ")[2]


def _reason(error: Exception) -> str:
    text = first_line(_said(error), limit=2000)
    return text.rpartition("was false. ")[2][:300]
