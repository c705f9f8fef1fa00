"""Integer inputs that count positions, and so go on counting when a sample is stretched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.inputs.conform import Slot

Feeds = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Count:
    """Each row counts up from `offset`, plus the size of the axis `after` if there is one."""

    slot: Slot
    offset: int
    after: tuple[str, int] | None = None

    def at(self, feeds: Feeds) -> np.ndarray:
        """It stops at the end of any table that it indexes."""
        shape = feeds[self.slot.name].shape
        first = self.offset + (feeds[self.after[0]].shape[self.after[1]] if self.after else 0)
        last = self.slot.indexes - 1 if self.slot.indexes else np.iinfo(self.slot.dtype).max
        row = (first + np.arange(shape[-1] if shape else 1)).clip(0, last)
        return np.broadcast_to(row.reshape(shape[-1:]), shape).astype(self.slot.dtype, order="C")


def find_counts(slots: Sequence[Slot], samples: Sequence[Feeds]) -> dict[str, Count]:
    free = [
        (slot.name, axis)
        for slot in slots
        for axis, dim in enumerate(slot.dims or ())
        if isinstance(dim, str)
    ]
    found = {}
    for slot in slots:
        values = [feeds[slot.name] for feeds in samples]
        if slot.dtype.kind not in "iu" or slot.mask or not all(value.size for value in values):
            continue
        starts = [int(value.flat[0]) for value in values]
        if max(int(value.max()) for value in values) < 2:
            continue  # A switch or a mask would pass for a count.
        counts = [Count(slot, 0, axis) for axis in sorted(free, key=lambda axis: not axis[1])]
        if len(set(starts)) > 2:  # Two samples fit some offset by chance.
            counts += [Count(slot, starts[0] - samples[0][n].shape[a], (n, a)) for n, a in free]
        if any(value.shape[-1:] > (2,) for value in values):
            counts.append(Count(slot, starts[0]))
        for count in counts:
            if all(np.array_equal(count.at(feeds), feeds[slot.name]) for feeds in samples):
                found[slot.name] = count
                break
    return found
