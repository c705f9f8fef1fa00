"""Chooses a plan on some samples, and judges it on the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from bisect_trt.quantisation.loss import Limit, Loss

AnyPlan = TypeVar("AnyPlan")
# Room for the engine's rounding, and for the luck that picking the best of many plans brings.
_MARGIN = 0.9


@dataclass(frozen=True, eq=False)
class Repair(Generic[AnyPlan]):
    plan: AnyPlan
    chosen_on: Sequence[int]
    held_out: Sequence[int]  # Samples that had no part in choosing the plan.
    held_out_loss: Loss | None
    loss: Loss  # Over all samples.


def cautious_plans(
    samples: Sequence[int],
    limit: Limit,
    choose: Callable[[Sequence[int], Limit], AnyPlan | None],
    loss: Callable[[AnyPlan, Sequence[int]], Loss],
) -> Iterator[Repair[AnyPlan]]:
    """Plans that meet the limit on the reference, each more cautious than the one before.

    Half of the samples choose and the others judge. If those refuse, half of them join the
    choosers, so that a plan is never judged on a sample that shaped it.
    """
    choosing, held_out = list(samples[::2]), list(samples[1::2])
    for attempt in range(1, 5):
        plan = choose(choosing, limit.times(_MARGIN**attempt))
        if plan is not None:
            unseen = loss(plan, held_out) if held_out else None
            overall = loss(plan, samples)
            if limit.allows(overall) and (unseen is None or limit.allows(unseen)):
                yield Repair(plan, choosing, held_out, unseen, overall)
                continue
        joining = held_out[::2] if attempt < 3 else held_out
        choosing, held_out = choosing + joining, [i for i in held_out if i not in joining]
