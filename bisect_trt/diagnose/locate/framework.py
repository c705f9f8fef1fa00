"""Pairs the values that the user recorded in their framework with the tensors of the model."""

from __future__ import annotations

import functools
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.locate.stretches import Stretches, judge_stretches
from bisect_trt.graph.modules import Modules
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.recorded import INPUT
from bisect_trt.numerics.likeness import nearest
from bisect_trt.trial import Trial


@dataclass(frozen=True)
class ValueMismatch:
    """A tensor, and the framework's value that it should have."""

    tensor: str
    key: str
    certain: bool  # It is known that this value belongs to this tensor.


class FrameworkValues:
    """One sample's values from the framework, set beside the reference's tensors."""

    def __init__(self, trial: Trial, sample: Sample, excused: Container[str]) -> None:
        """`excused` are the tensors that may differ in a right export."""
        self.trial, self.graph = trial, trial.graph
        self.modules = Modules(trial.graph)
        inner = {key: value for key, value in sample.inner.items() if not key.startswith(INPUT)}
        self.values = {**inner, **sample.expected}
        self.order = {key: position for position, key in enumerate(self.values)}
        facts = trial.expected.facts
        made = [name for name in self.graph.written_by(trial.nodes) if name in facts]
        made = [name for name in made if name not in excused]
        # A name that is a module's too, as `relu` may be, is taken for the module's.
        self.named = [
            name
            for name in made
            if name in sample.expected or (name in inner and not self.modules.nodes(name))
        ]
        # The other values, whose tensors have to be found by likeness.
        self.unnamed = {key: value for key, value in inner.items() if key not in self.named}
        self.made = made  # The tensors that could have a value.

    @functools.cached_property
    def most_alike(self) -> dict[str, str]:
        """By tensor: the key of the value that is most like it, if any is."""
        expected = self.trial.expected
        shapes = {value.shape for value in self.unnamed.values()}
        alike = [name for name in self.made if expected.facts[name].shape in shapes]
        return nearest(self.unnamed, expected.values(alike))

    @functools.cached_property
    def agreeing(self) -> dict[str, str]:
        """By tensor: the key of the value that it agrees with."""
        pairs = self.most_alike | {name: name for name in self.named}
        values = {name: self.values[key] for name, key in pairs.items()}
        found = self.trial.expected.judge(values, thorough=False)
        return {name: key for name, key in pairs.items() if found[name].right}

    @functools.cached_property
    def unmatched(self) -> list[str]:
        """The keys of the values that agree with no tensor, and have no tensor's name."""
        known = {name: self.values[key] for name, key in self.agreeing.items()}
        known.update(self.trial.experiment.feeds)
        return [
            key
            for key, value in self.unnamed.items()
            if not any(same_value(value, other) for other in known.values())
        ]

    def stretches(self, *differences: ValueMismatch) -> Stretches:
        """Each tensor that has a value, computed from the framework's own values before it."""
        pairs = {**self.agreeing, **{name: name for name in self.named}}
        pairs.update((each.tensor, each.key) for each in differences)
        tensors = {name: self.values[key] for name, key in pairs.items()}
        return judge_stretches(self.trial, Outcome(Status.RAN, tensors))


def same_value(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or not np.array_equal(one.flat[:8], other.flat[:8]):
        return one is other
    return np.array_equal(one, other)
