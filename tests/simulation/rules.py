"""How the simulated engine misbehaves. The conditions follow reports on NVIDIA's issue tracker."""

import itertools
import zlib
from dataclasses import dataclass

import numpy as np

from bisect_trt.core.experiment import Status


@dataclass(frozen=True)
class Rule:
    """`node` goes wrong in a build where every condition holds. Nodes are given by tag."""

    node: str
    effect: str = "offset"
    fused: tuple = ()  # This chain is built in one piece: linked, with no inner tensor marked.
    linked: tuple = ()  # This chain is linked, marked or not.
    marked: tuple = ()
    unmarked: tuple = ()
    min_nodes: int = 0
    min_outputs: int = 0
    above: float = 0.0  # Only where the node's first input is this large.
    run_rate: float = 1.0
    build_rate: float = 1.0
    failure: Status | None = None
    message: str = ""

    def applies(self, view):
        links = [*itertools.pairwise(self.fused), *itertools.pairwise(self.linked)]
        return (
            (not self.node or self.node in view.present)
            and view.links.issuperset(links)
            and view.marked.issuperset(self.marked)
            and view.marked.isdisjoint((*self.unmarked, *self.fused[:-1]))
            and len(view.present) >= self.min_nodes
            and view.output_count >= self.min_outputs
        )

    def corrupt(self, value, inputs):
        if np.abs(inputs[0]).max() < self.above:
            return value
        if value.dtype == bool:
            return value ^ (np.arange(value.size) == 5).reshape(value.shape)
        wrong = value.astype(np.float32)
        rng = np.random.default_rng(zlib.crc32(self.node.encode()))
        scale = np.sqrt(np.nanmean(wrong**2)) if np.isfinite(wrong).any() else 1.0
        if self.effect == "offset":
            wrong += 2 * scale * rng.standard_normal(wrong.shape)
        elif self.effect == "slight":
            wrong += 0.03 * scale * rng.standard_normal(wrong.shape)
        elif self.effect == "faint":
            wrong += 0.25 * scale * rng.standard_normal(wrong.shape)
        elif self.effect == "rows":
            wrong = np.roll(wrong, 1, axis=0)
        elif self.effect == "element":
            wrong.flat[rng.integers(wrong.size)] += 8 * scale
        elif self.effect == "nan":
            wrong.flat[rng.integers(wrong.size)] = np.nan
        else:
            raise ValueError(self.effect)
        return wrong
