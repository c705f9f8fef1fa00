"""How a run's host memory is shared out.

A run needs its processes, the weights, and the few tensors of one step. Whatever else it keeps only
saves time, and takes a share of one **room**. What does not fit there is spilled or recomputed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from bisect_trt.errors import UnfitError

# Bytes of weights from which one build takes most of a run's memory, and most of its time.
LARGE_WEIGHTS = 1 << 30
_MOST_ROOM = 1 << 30  # 256 marks of 4 MiB. More saves few builds.
_LIMIT_OVER_ROOM = 4  # The rest is for the processes, and for the tensors of one step.
_PROCESS = 104 << 20  # With its libraries and no model. There are three: ours, and two workers.
_WORKING_TENSORS = 7  # What a step reads, makes and rounds, with a skip connection or two.


@dataclass(frozen=True)
class Memory:
    limit: float = math.inf
    given: bool = False  # By the user. One that the machine sets stops no run.

    @property
    def room(self) -> int:
        """Each share below follows from this."""
        return int(min(self.limit / _LIMIT_OVER_ROOM, _MOST_ROOM))

    @property
    def held(self) -> int:
        """For what a process keeps for later: live tensors, or outcomes."""
        return self.room // 2

    @property
    def idle(self) -> int:
        """For what a worker has freed, and would rather not ask the system for again."""
        return self.room // 8

    @property
    def samples(self) -> int:
        """For the user's samples after the first."""
        return self.room // 8

    @property
    def mapped(self) -> int:
        """For right values. They lie in scratch files, so this is mostly disk."""
        return self.room * 2

    @property
    def remembered(self) -> int:
        """For the results of products with large weights, where memory is not short."""
        return self.held if self.room == _MOST_ROOM else 0

    def for_marks(self, largest: int) -> int:
        """In one build. The engine holds them beside the tensors that it is working on."""
        return max(min(self.room + self.idle - _WORKING_TENSORS * largest, self.room), 0)

    def holds_two_steps(self, tensor: int) -> bool:
        """Whether the reference may work during a build. `tensor`: bytes that both would hold."""
        return self.room == _MOST_ROOM and _WORKING_TENSORS * tensor <= self.held

    def exceeded_by(self, engine: int) -> str:
        """A warning, if an engine's process took too much. What it allocates is its own choice."""
        if not self.given or engine + 2 * _PROCESS <= self.limit:
            return ""
        return (
            f"The engine's own process took {_shown(engine)}, so the run did not keep to its limit "
            f"of {_shown(self.limit)}. Raise --max-memory, or give a smaller input."
        )

    def check(self, largest: int, weights: int, marked: int = 0) -> None:
        """In bytes. `marked`: of marks that can decide a verdict, so none is left out to fit."""
        fixed = 3 * _PROCESS + weights
        step = (_WORKING_TENSORS + 1) * largest + marked  # With our own copy of the input.
        need = fixed + max(step, min(fixed // 2, _MOST_ROOM))  # The room is a share of any limit.
        if self.limit < need:
            marks = f", the tensors that it must mark {_shown(marked)}" if marked else ""
            raise UnfitError(
                f"The memory limit of {_shown(self.limit)} is too small for this model: its "
                f"largest tensor takes {_shown(largest)}{marks} and its weights {_shown(weights)}.",
                f"Give --max-memory {math.ceil(need / 2**26) * 64}M or more, or a smaller input.",
            )


def _shown(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
