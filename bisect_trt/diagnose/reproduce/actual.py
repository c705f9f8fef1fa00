"""`--actual`: what the user's application really gave, beside the reference and our own build."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.core.findings import ActualState
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.engines.process import dtype_named
from bisect_trt.graph.types import numpy_type
from bisect_trt.inputs.files import Stored
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.distance import distance
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial import Observation, Trial

_FLOATS = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)))
_INTEGERS = tuple(map(np.dtype, (np.int64, np.int32)))
_RANDOM = Comparison(State.UNJUDGED, reason="it depends on a random operator")


@dataclass(frozen=True, eq=False)
class ActualOutputs:
    """The user's values, judged as if an engine of ours had given them."""

    model: WholeModel
    trial: Trial  # The whole model on their sample.
    observation: Observation
    types: Mapping[str, np.dtype]  # Of the engine's inputs and outputs, or else the model's.
    ours: ModelRun | None  # Our build on that sample, if it ran.
    criterion: Criterion = Criterion.NOT_APPLIED
    coarser: str = ""  # A precision that was not asked for, and whose rounding explains them.
    same: bool | None = None  # As our build's, to within rounding.
    same_bits: bool = False

    @property
    def state(self) -> ActualState:
        if self.observation.symptom and not self.coarser:
            return "fault"
        right = all(found.right for found in self.observation.comparisons.values())
        return "rounding" if right else "unjudged"

    @property
    def passes(self) -> bool:
        if self.criterion is Criterion.NOT_APPLIED:
            return self.state == "rounding"
        return self.criterion is Criterion.MET


@np.errstate(all="ignore")  # Misread bytes are any number at all.
def compare_actual(model: WholeModel, runs: Sequence[ModelRun]) -> ActualOutputs | None:
    """Needs only the reference. `runs` is whatever our own build has shown."""
    if not (stored := model.problem.actual):
        return None
    model.listener.step("check your outputs")
    graph, sample = model.context.graph, model.problem.samples[0]
    ran = (each for each in runs if each.observation.outcome.status is Status.RAN)
    ours = next((each for each in ran if each.setup.sample is sample), None)
    types = {n: numpy_type(graph.element_type(n) or 1) for n in (*graph.inputs, *graph.outputs)}
    for each in runs[:1]:
        types.update((n, dtype_named(t)) for n, t in each.observation.outcome.types.items())

    trial = model.trial(sample.feeds)
    right, built = trial.expected.values(stored), ours.observation.tensors if ours else {}
    values = {}
    for name, tensor in stored.items():
        like = right.get(name, built.get(name))
        values[name] = _typed(tensor, types[name], like)
        if like is not None and not (name in built and built[name].shape == values[name].shape):
            values[name] = _shaped(trial, name, values[name], like)

    theirs = _judged(trial, values)
    judged = ActualOutputs(model, trial, theirs, types, ours, _by_criterion(model, trial, theirs))
    judged = dataclasses.replace(judged, coarser=_coarser(trial, theirs))
    if ours is None or not values.keys() <= built.keys():
        return judged
    same_bits = all(_equal(value, built[name]) for name, value in values.items())
    same = same_bits or all(_alike(name, theirs, ours) for name in values)
    return dataclasses.replace(judged, same=same, same_bits=same_bits)


def types_like(dtype: np.dtype) -> tuple[np.dtype, ...]:
    """This type, and then the others in which an engine or its caller may hold such a tensor."""
    others = _FLOATS if is_float(dtype) else _INTEGERS if dtype in _INTEGERS else ()
    return tuple(dict.fromkeys((dtype, *others)))


def in_precision(trial: Trial, precision: str) -> Trial:
    return trial.but(config=trial.experiment.config.but(precision=precision))


def reinterpreted(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Flat, with as many whole elements as its bytes hold."""
    content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return content[: content.size - content.size % dtype.itemsize].view(dtype)


def _typed(tensor: Stored, dtype: np.dtype, like: np.ndarray | None) -> np.ndarray:
    """Raw bytes have the engine's type, unless they fill the tensor in another and lie closer."""
    value = tensor.array
    if not tensor.raw:
        value = convert(value, value.dtype.newbyteorder("=")) if not value.dtype.isnative else value
        return convert(value, np.float32) if tensor.untyped and dtype in _FLOATS[:3] else value
    if like is None:
        return reinterpreted(value, dtype)

    def error(read: np.ndarray) -> float:
        apart = distance(like.reshape(-1)[: read.size], read[: like.size])
        return np.inf if apart.misplaced else apart.bulk

    fitting = [other for other in types_like(dtype) if other.itemsize * like.size == value.size]
    return min((reinterpreted(value, each) for each in (*fitting, dtype)), key=error)


def _shaped(trial: Trial, name: str, value: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Undoes only what an application may do on purpose. Any other shape stays, and is wrong."""
    if value.shape == like.shape:
        return value
    if value.ndim == 1 and like.ndim > 1 and not value[like.size :].any():
        value = value[: like.size]  # The buffer was made for the profile's largest shape.
    if value.size == like.size and value.ndim != like.ndim:
        return value.reshape(like.shape)
    if value.ndim == like.ndim > 2:
        for move in ((-1, 1), (1, -1)):
            moved = np.moveaxis(value, *move)
            if moved.shape == like.shape:
                trial.listener.note(notes.actual_transposed(name, value.shape, like.shape))
                return np.ascontiguousarray(moved)
    return value


def _judged(trial: Trial, values: Mapping[str, np.ndarray]) -> Observation:
    """Their engine drew other random numbers than the reference does."""
    graph = trial.graph
    drawn = [name for name in values if graph.random & graph.ancestors([name])]
    observed = trial.judge(
        Outcome(Status.RAN, values), [name for name in values if name not in drawn]
    )
    comparisons = {**observed.comparisons, **dict.fromkeys(drawn, _RANDOM)}
    return dataclasses.replace(observed, comparisons=comparisons)


def _by_criterion(model: WholeModel, trial: Trial, theirs: Observation) -> Criterion:
    """A judge is asked only about tensors of the right shape, and never vouches for the others."""
    found = theirs.comparisons
    right = trial.expected.values(name for name in found if found[name] is not _RANDOM)
    if len(right) < len(found) or any(right[n].shape != theirs.tensors[n].shape for n in right):
        return Criterion.NOT_APPLIED
    return model.by_criterion(trial, theirs)


def _coarser(trial: Trial, theirs: Observation) -> str:
    """The user may have left out the flag that they built with. BF16 shows in the values."""
    wrong = {name: each.actual for name, each in theirs.symptom.wrong.items()}
    if not wrong or trial.experiment.config.precision:
        return ""
    short = all(_equal(value, convert(value, ml_dtypes.bfloat16)) for value in wrong.values())
    precisions = ["fp16", "bf16"] if short else ["fp16"]
    for precision in precisions:
        found = in_precision(trial, precision).expected.judge(wrong)
        if all(each.right for each in found.values()):
            return precision
    return ""


def _alike(name: str, theirs: Observation, ours: ModelRun) -> bool:
    value, found, own = theirs.tensors[name], theirs.comparisons[name], ours.observation
    if wrong := own.symptom.wrong.get(name):
        return wrong.match(value, found) is Match.SAME
    if found.state is not State.UNJUDGED:
        return found.right and own.comparisons[name].right
    return ours.trial.expected.between(name, own.tensors[name], value).right


def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and bool(
        np.all((one == other) | ((one != one) & (other != other)))
    )
