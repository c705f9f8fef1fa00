"""Runs a TensorRT engine again and again with no pause, since a pause can hide a race."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from . import wire
from .tally import Tally

_BATCH_BYTES = 1 << 26
_MOST_IN_A_BATCH = 32
_ALIGNMENT = 256
PACKED = ("int4", "float4_e2m1fn")  # Two to a byte on the GPU, where NumPy has one.


def repeat(runner: Any, infer: Callable[[], Mapping[str, wire.Raw]], tally: Tally) -> None:
    """By turns as a caller who waits for each result, and as one who queues many runs."""
    from polygraphy import cuda

    first = tally.results[0]
    places, size = {}, 0
    for name, value in first.items():
        places[name], size = size, size + value.data.nbytes + -value.data.nbytes % _ALIGNMENT
    batch = min(_BATCH_BYTES // max(size, 1), _MOST_IN_A_BATCH)
    # An output that shares an input's memory needs that input copied in again.
    queues = batch > 1 and size and first.keys() <= runner.output_allocator.buffers.keys()
    queues = queues and not any(value.dtype in PACKED for value in first.values())
    with cuda.DeviceArray.raw((batch * size if queues else 0,)) as store:
        while tally.left:
            for _ in range(min(tally.left, _MOST_IN_A_BATCH)):
                tally.add(infer())
            count = min(tally.left, batch) if queues else 0
            done = sum(_queue(runner, first, places, store.ptr + n * size) for n in range(count))
            if done < count:  # A plain run then shows the other shape, or raises the error.
                queues = False
            elif count:
                runner.stream.synchronize()
                for row in store.numpy().reshape(batch, size)[:count]:
                    tally.add({name: _at(row, places[name], first[name]) for name in first})
        runner.stream.synchronize()


def _queue(runner: Any, like: Mapping[str, wire.Raw], places: Mapping[str, int], to: int) -> bool:
    """One run, with its outputs set aside on the GPU. False if it fails or changes a shape."""
    from polygraphy import cuda

    allocator, stream = runner.output_allocator, runner.stream.ptr
    if not runner.context.execute_async_v3(stream):
        return False
    if any(tuple(allocator.shapes[name]) != value.shape for name, value in like.items()):
        return False
    for name, value in like.items():
        source, kind = allocator.buffers[name].ptr, cuda.MemcpyKind.DeviceToDevice
        cuda.wrapper().memcpy(to + places[name], source, value.data.nbytes, kind, stream)
    return True


def _at(row: np.ndarray, place: int, like: wire.Raw) -> wire.Raw:
    return like._replace(data=row[place : place + like.data.nbytes])
