"""How an input that was compared is told under `Covers`."""

from __future__ import annotations

import operator

import numpy as np

from bisect_trt.core.findings import Covered
from bisect_trt.diagnose.explain.describe import family, listing
from bisect_trt.diagnose.explain.sizes import show_feeds
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.inputs.conform import show_shape


def covered(run: ModelRun) -> tuple[str, Covered]:
    """The input in full, with every tensor's shape, and in brief, by its named sizes."""
    sample, filled = run.setup.sample, _how_filled(run)
    shapes = ", ".join(f"{name}:{show_shape(v.shape)}" for name, v in sample.feeds.items())
    sizes = show_feeds(run.trial.graph.inputs, sample.feeds)
    line = "; ".join((f"{sample.label} ({shapes})", *filled))
    return line, Covered(sample.label, sizes, tuple(filled))


def _how_filled(run: ModelRun) -> list[str]:
    """A long shape says little if the integers in it stayed small, so their ranges are told."""
    if run.setup.origin is None:
        return []
    origin, feeds, counts = run.model.origin.feeds, run.setup.sample.feeds, run.model.counts
    grown = [n for n in feeds if any(map(operator.gt, feeds[n].shape, origin[n].shape))]
    plain = [name for name in grown if feeds[name].dtype.kind not in "iu"]
    repeated = [name for name in plain if origin[name].size]
    made_up = [name for name in plain if not origin[name].size]
    parts = []
    if repeated:
        parts.append(f"{listing(family(repeated, feeds), 3)} repeated")
    if made_up:
        parts.append(f"{listing(family(made_up, feeds), 3)} filled by us")
    for name, value in feeds.items():
        if value.dtype.kind in "iu" and value.size:
            low, high = int(value.min()), int(value.max())
            reach = f"{low} to {high}" if low < high else str(low)
            if name in counts and np.array_equal(value, counts[name].at(feeds)):
                parts.append(f"{name} counted, {reach}")
            elif grown:
                parts.append(f"{name} {'only repeated,' if name in grown else 'left at'} {reach}")
    return parts
