"""How often an experiment is repeated before it is believed to pass."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from bisect_trt.core.findings import Rate
from bisect_trt.thresholds import CONFIDENCE, MOST_REPEATS

SHORT_BURST = 8


@dataclass(frozen=True)
class Repeats:
    """How many right answers in a row it takes. Cuts and splices inherit their trial's."""

    runs: int = 1
    builds: int = 1
    runs_differ: bool = False  # The fault is not the same in every run.

    @property
    def comes_and_goes(self) -> bool:
        """Some runs of one engine are right, as in a race."""
        return self.runs > 1

    def bursts(self, seconds: float) -> list[dict[str, Any]]:
        """The runs of one engine, as changes to an experiment. A short burst often suffices."""
        if self.runs == 1:  # Of many different results, all wrong, a rare one may be right.
            return [{"runs": SHORT_BURST} if self.runs_differ else {}]
        short = {"runs": min(self.runs, SHORT_BURST), "seconds": seconds / 10}
        if self.runs <= SHORT_BURST and not seconds:
            return [short]
        # A race that shows often needs less time, even where a mark makes it ten times rarer.
        often = self.runs_differ and self.runs < MOST_REPEATS["run"]
        return [short, {"runs": self.runs, "seconds": seconds / (3 if often else 1)}]

    def after(self, rate: Rate | None) -> Repeats:
        """These repeats, raised so that a fault at this rate would hardly be missed."""
        if rate is None:
            return self
        needed = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - min(max(rate.low, 1e-4), 0.99)))
        needed = 1 if rate.wrong == rate.trials else min(needed, MOST_REPEATS[rate.varies])
        if rate.varies == "run":
            return replace(self, runs=max(self.runs, needed), runs_differ=True)
        return replace(self, builds=max(self.builds, needed))
