"""`bisect_trt.record`: what a PyTorch module and its submodules are given, and what they give."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.inputs.recorded import INPUT, OUTPUT, module_key
from bisect_trt.numerics.arrays import as_array


class Recording(dict[str, np.ndarray]):
    """One sample with the framework's values, in the order in which they were computed."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an `.npz` file for `--input`."""
        arrays: dict[str, Any] = self
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)


def record(module: Any, /, *args: Any, **kwargs: Any) -> Recording:
    """Calls a PyTorch module once, in the mode that it is in, and records it for `run`."""
    import torch

    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"A {type(module).__name__} is not a PyTorch module.",
            "Give the torch.nn.Module that you exported, and then its arguments.",
        )
    recorder = _Recorder(torch.Tensor)
    for name, value in _leaves(_by_parameter(module, args, kwargs)):
        if isinstance(value, torch.Tensor | int | float):
            recorder.keep(INPUT + name, value)
    with contextlib.ExitStack() as hooks:
        for path, child in module.named_modules():
            if path and not isinstance(child, torch.jit.ScriptModule):  # Those take no hooks.
                before, after = (
                    functools.partial(f, path) for f in (recorder.enter, recorder.leave)
                )
                hooks.enter_context(child.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(child.register_forward_hook(after))
        result = module(*args, **kwargs)
    for name, value in _leaves(result):
        if isinstance(value, torch.Tensor):
            recorder.keep(OUTPUT + (name or "0"), value)
    return recorder.recording


class _Recorder:
    def __init__(self, tensor_type: type) -> None:
        self.recording = Recording()
        self._tensor_type = tensor_type
        self._calls: Counter[str] = Counter()
        self._latest: dict[int, np.ndarray] = {}  # By the tensor's id, which may be used again.

    def enter(self, path: str, module: Any, args: Any, kwargs: Any) -> None:
        """An argument is kept only if it is new, as when plain code between modules made it."""
        self._calls[path] += 1
        for name, value in _leaves({**dict(enumerate(args)), **kwargs}):
            if self._is_dense(value) and self._copy_of(value) is None:
                self.keep(module_key(path, self._calls[path], argument=name), value)

    def leave(self, path: str, module: Any, args: Any, result: Any) -> None:
        for name, value in _leaves(result):
            if self._is_dense(value):
                self.keep(module_key(path, self._calls[path], item=name), value)

    def keep(self, key: str, value: Any) -> None:
        """A copy, since a later operation may work in place."""
        if (copy := self._copy_of(value)) is None:
            copy = self._latest[id(value)] = _savable(value).copy()
        self.recording[key] = copy

    def _copy_of(self, value: Any) -> np.ndarray | None:
        known = self._latest.get(id(value))
        if known is not None and np.array_equal(known, _savable(value)):
            return known
        return None

    def _is_dense(self, value: Any) -> bool:
        if not isinstance(value, self._tensor_type):
            return False
        kinds = ("is_sparse", "is_nested", "is_quantized", "is_meta")
        return not any(getattr(value, kind) for kind in kinds)


def _savable(value: Any) -> np.ndarray:
    """NumPy's files have no BF16 or FP8, and FP32 holds those exactly."""
    array = as_array(value)
    return array if array.dtype.kind in "biufc" else array.astype(np.float32)


def _by_parameter(module: Any, args: Any, kwargs: Any) -> Mapping[Any, Any]:
    """In the order of the signature, which is that of the exported model's inputs."""
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # A traced module has none.
        return {**dict(enumerate(args)), **kwargs}
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named.update(value if is_rest else {name: value})
    return named


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What lies in nested tuples, lists, mappings and dataclasses, under names such as `past.0`."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, tuple | list):
        items = list(enumerate(value))
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        yield name, value
        return
    for key, item in items:
        yield from _leaves(item, f"{name}.{key}" if name else str(key))
