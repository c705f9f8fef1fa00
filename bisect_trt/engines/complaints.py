"""Reads an engine's own messages. Two errors are told apart by their first lines."""

from __future__ import annotations

import dataclasses
import re

from bisect_trt.core.experiment import Outcome

# TensorRT's parser puts this above any reason that a layer gives.
_HEADING = re.compile(r"\AInvalid Node - .*\n(?=\s*\S)")
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|bad_alloc|MemoryError|Failed to allocate|CUDA Error: 2\b|ALLOC_FAILED"
    r"|insufficient (device )?(memory|workspace)|memory is insufficient|MemoryAllocation",
    re.IGNORECASE,
)
_CUDA_ERROR = re.compile(
    r"cuda[ _]?(error|failure)|cuda (runtime|driver) \(|_STATUS_(EXECUTION_FAILED|NOT_INITIALIZED)"
    r"|illegal (memory access|instruction|address)|misaligned address|device-side assert"
    r"|unspecified launch failure|launch timed out",
    re.IGNORECASE,
)
_REFUSES_GPU = re.compile("compute capability|unsupported (sm|gpu)|not supported", re.IGNORECASE)


def is_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message))


def is_cuda_error(message: str) -> bool:
    """After one of these, every later call in that process may fail too."""
    return bool(_CUDA_ERROR.search(message))


def refuses_gpu(outcome: Outcome) -> bool:
    return bool(_REFUSES_GPU.search(outcome.message))


def reason_first(outcome: Outcome) -> Outcome:
    return dataclasses.replace(
        outcome,
        message=_HEADING.sub("", outcome.message),
        named_nodes={name: _HEADING.sub("", said) for name, said in outcome.named_nodes.items()},
    )
