"""The inputs on which a draft is verified."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from bisect_trt.core.experiment import Experiment
from bisect_trt.diagnose.explain.notes import dropped, unfair
from bisect_trt.diagnose.reproduce.samples import setups
from bisect_trt.diagnose.reproduce.whole_model import Setup, WholeModel, holds
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.perturb import perturbed
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.interface import interface_of
from bisect_trt.trial import Trial

_PERTURBATIONS = 2


@dataclass(frozen=True, eq=False)
class Input:
    """One input that a draft must get right."""

    setup: Setup
    trial: Trial  # Of the original model.
    given: bool  # The user's own sample, which no profile may leave out.
    perturbed: bool = False


def inputs_of(model: WholeModel) -> list[Input]:
    """The user's samples, and the bounds of their profiles that the model can take."""
    return [
        Input(setup, model.trial_of(setup), setup.origin is None)
        for setup in setups(model)
        if setup.origin is None or not model.refusal(setup.sample.feeds)
    ]


def inputs_near(model: WholeModel, near: Setup) -> Iterator[Input]:
    """Slightly changed copies of an input, so that a fix is not fitted to one sample."""
    slots = interface_of(model.context.graph).inputs
    for seed in range(_PERTURBATIONS):
        if feeds := perturbed(near.sample.feeds, slots, seed):
            sample = Sample(f"{near.sample.label} perturbed ({seed + 1})", feeds)
            if refusal := model.refusal(feeds):
                model.listener.note(dropped(sample, refusal))
                continue
            if why := model.unfair(feeds):
                model.listener.note(unfair(sample, why))
                continue
            setup = dataclasses.replace(near, sample=sample, origin=near.sample)
            yield Input(setup, model.trial_of(setup), given=False, perturbed=True)


def experiment_on(draft: Draft, each: Input) -> Experiment | None:
    """None if the draft's profiles do not hold the input's shapes."""
    profiles, base = draft.problem.profiles, each.trial.experiment
    order = sorted(range(len(profiles)), key=lambda index: index != base.profile)
    holding = [index for index in order if holds(profiles[index], base.feeds)]
    if profiles and not holding:
        return None
    return dataclasses.replace(
        base,
        nodes=frozenset(range(len(draft.graph.nodes))),
        outputs=draft.graph.outputs,
        config=draft.config,
        profiles=profiles,
        profile=holding[0] if holding else 0,
    )
