"""Finds which of a model's own outputs create a fault in another.

Invariant: the victim with the outputs in hand shows the fault, and the victim alone does not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial import Trial


def victim_of(trial: Trial, outputs: Collection[str]) -> str:
    """The output that most of the model serves: extra outputs are taps and small heads."""
    return max(
        filter(outputs.__contains__, trial.outputs),
        key=lambda name: len(trial.graph.ancestors([name], trial.given)),
    )


def heads_of(trial: Trial, outputs: Collection[str]) -> set[int]:
    """The nodes that are there for these outputs only."""
    graph, others = trial.graph, set(trial.outputs).difference(outputs)
    return graph.ancestors(outputs, trial.given) - graph.ancestors(others, trial.given)


def triggers_of(trial: Trial, victim: str, remaining: Symptom, likely: Sequence[str]) -> list[str]:
    """The other outputs without which `victim` is right.

    `remaining` is what other faults leave wrong once this one is gone.
    """

    def shows(outputs: tuple[str, ...]) -> bool | None:
        observed = trial.observe(outputs=outputs)
        others_only = observed.each(remaining).get(victim) is Match.SAME
        return (
            None
            if observed.outcome.failed
            else victim in observed.symptom.wrong and not others_only
        )

    # A choice of outputs also drops the nodes that none needs, and the fault may need those.
    unused = len(trial.graph.ancestors(trial.outputs, trial.given)) < len(trial.nodes)
    if unused and trial.outputs[1:] and not shows(trial.outputs):
        return []
    found = triggering_outputs(trial, victim, shows, likely)
    # Beside larger faults it may not show with every output either, and then nothing is learnt.
    return found if not (found and remaining) or shows(trial.outputs) else []


def triggering_outputs(
    trial: Trial,
    victim: str,
    shows: Callable[[tuple[str, ...]], bool | None],
    likely: Sequence[str] = (),
) -> list[str]:
    """`shows(outputs)` is None where the build has no answer. `likely` outputs are tried first."""

    def shows_with(others: Collection[str]) -> bool | None:
        return shows(tuple(name for name in trial.outputs if name == victim or name in others))

    others = [name for name in trial.outputs if name != victim]
    if not others or shows_with(()) is not False:
        return []
    first = [name for name in others if name in likely]
    start = first if first and shows_with(first) else others
    return minimal_subset(start, lambda subset: bool(shows_with(subset)))
