"""What a caller must do to get the results that were checked, with the engine's own types."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.diagnose.explain.describe import family, listing
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.inputs.conform import Slot, show_shape
from bisect_trt.inputs.interface import interface_of

_SET_SHAPE = "set_input_shape before every run"


def in_full(run: ModelRun) -> tuple[str, ...]:
    """A line for each tensor."""
    interface, items = interface_of(run.trial.graph), []
    for slot in interface.inputs:
        item = f"Feed '{slot.name}' as contiguous {_type(slot, run)}, {show_shape(slot.dims)}"
        if _needs_shape(slot, run):
            item += f", and call {_SET_SHAPE}"
        items.append(f"{item}.")
    items += [f"Read '{slot.name}' as {_type(slot, run)}, by name." for slot in interface.outputs]
    return (*items, *_profile(run))


def in_brief(run: ModelRun) -> str:
    """Tensors of one type go together."""
    interface = interface_of(run.trial.graph)
    parts = []
    if interface.inputs:
        parts.append(f"Feed {_by_type(interface.inputs, run, 'contiguous ')}.")
    if any(_needs_shape(slot, run) for slot in interface.inputs):
        parts.append(f"Call {_SET_SHAPE}.")
    parts.append(f"Read {_by_type(interface.outputs, run)}, by name and not by position.")
    return " ".join((*parts, *_profile(run)))


def _by_type(slots: Sequence[Slot], run: ModelRun, how: str = "") -> str:
    groups: dict[str, list[str]] = {}
    for slot in slots:
        groups.setdefault(_type(slot, run), []).append(slot.name)
    every = [slot.name for slot in slots]
    return ", and ".join(
        f"{listing(map(repr, family(names, every)))} as {how}{dtype}"
        for dtype, names in groups.items()
    )


def _type(slot: Slot, run: ModelRun) -> str:
    taken = run.observation.outcome.types.get(slot.name, slot.dtype.name)
    return taken if taken == slot.dtype.name else f"{taken} (not the model's {slot.dtype})"


def _needs_shape(slot: Slot, run: ModelRun) -> bool:
    """Only TensorRT's own API needs a separate call for an input's shape."""
    dynamic = slot.dims is None or any(isinstance(size, str) for size in slot.dims)
    return dynamic and bool(run.trial.engine.kind.trtexec)


def _profile(run: ModelRun) -> list[str]:
    if len(run.model.problem.profiles) > 1:
        return ["Select the profile that holds your shape before you set the shape."]
    return []
