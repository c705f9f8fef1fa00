"""Decides which stored tensor is which of the model's inputs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.inputs.conform import Hint, Slot, conform, show_shape
from bisect_trt.inputs.dumps import dump_of, tensor_named
from bisect_trt.inputs.file_names import bound_by_name, gathered
from bisect_trt.inputs.files import Stored, read_file
from bisect_trt.inputs.folders import is_numbered, read_folder
from bisect_trt.inputs.recorded import is_recording, module_value, named_as_in_model
from bisect_trt.numerics.rounding import is_float

Hold = Callable[[np.ndarray], np.ndarray]  # Gives an equal array, which may lie in a file.
_POSITIONAL = re.compile(r"(arr_\d+)?")
_IN_PYTHON = (
    "Give a mapping from names, or a tuple in the model's order. A list is several samples."
)


@dataclass(frozen=True, eq=False)
class Sample:
    label: str
    feeds: Mapping[str, np.ndarray]
    expected: Mapping[str, np.ndarray] = field(default_factory=dict)
    random: bool = False
    # The framework's other values, by a tensor's name or a module's path.
    inner: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    weights: Collection[str] = ()  # Listed as inputs, but constants to TensorRT.
    is_inner: Callable[[str], bool] = lambda name: False  # Whether a tensor or module is so called.


def load_samples(
    specs: Sequence[str],
    interface: Interface,
    hints: Mapping[str, Hint],
    notes: list[str],
    hold: Hold = np.asarray,
) -> list[Sample]:
    """Each spec is FILE or NAME=FILE. One file serves every sample of a folder beside it."""
    names = [slot.name for slot in interface.inputs]
    outputs = [slot.name for slot in interface.outputs if slot.name not in names]
    columns = [_read(spec, names, "input", notes, hold=hold, beside=outputs) for spec in specs]
    if len(columns) > 1 and all(_is_whole(s, names) for column in columns for s in column):
        columns = [[sample for column in columns for sample in column]]
    counts = {len(column) for column in columns} - {1}
    if len(counts) > 1:
        raise InputError(
            f"The --input folders hold different numbers of samples: {sorted(counts)}.",
            "Give each input the same number.",
        )
    samples = []
    for row in range(max(counts, default=1)):
        stored = [tensor for column in columns for tensor in column[row % len(column)]]
        sample = bind(stored, interface, hints, notes)
        for name, value in sample.feeds.items():  # One that was converted is a new array.
            if row and not any(np.may_share_memory(value, tensor.array) for tensor in stored):
                sample = replace(sample, feeds={**sample.feeds, name: hold(value)})
        samples.append(sample)
    return samples


def load_expected(
    specs: Sequence[str],
    interface: Interface,
    arrays: Sequence[Stored] = (),
    notes: list[str] | None = None,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The outputs, and the inner values."""
    stored = _outputs(specs, interface, arrays, "--expected", notes)
    names = [slot.name for slot in interface.outputs]
    if is_recording(stored, names):
        own, inner = named_as_in_model(stored, (), interface.outputs)
        paired = {tensor.name: tensor for tensor in own}
    else:
        paired, inner = _pair(stored, interface.outputs, "output", "--expected")
    is_known = any(_is_inner(tensor.name, interface) for tensor in inner)
    if inner and len(paired) < len(names) and not is_known:  # Most likely a misspelt output.
        raise _unknown(inner[0], names, "output")
    return _as_expected(paired, interface), _as_inner(inner)


def load_actual(
    specs: Sequence[str],
    interface: Interface,
    arrays: Sequence[Stored] = (),
    notes: list[str] | None = None,
) -> dict[str, Stored]:
    """Shapes and raw bytes are left as they are, since a wrong size is itself a symptom."""
    stored = _outputs(specs, interface, arrays, "--actual", notes, runner="trt")
    paired = _pair_outputs(stored, interface, "--actual")
    actual = {}
    for slot in (slot for slot in interface.outputs if slot.name in paired):
        if slot.dtype == object:
            raise InputError(
                f"'{slot.name}' holds text, which no TensorRT gives.", "Leave it out of --actual."
            )
        tensor = paired[slot.name]
        plain = tensor.array.dtype.kind in "biuf" or is_float(tensor.array.dtype)
        actual[slot.name] = tensor if plain else replace(tensor, array=conform(tensor, slot, []))
    return actual


def _outputs(
    specs: Sequence[str],
    interface: Interface,
    arrays: Sequence[Stored],
    flag: str,
    notes: list[str] | None,
    runner: str = "",
) -> list[Stored]:
    outputs, stored = [slot.name for slot in interface.outputs], list(arrays)
    for spec in specs:
        name = spec.partition("=")[0]
        names = [*outputs, name] if "=" in spec and _is_inner(name, interface) else outputs
        first, *others = _read(spec, names, "output", [] if notes is None else notes, runner)
        if others:
            raise InputError(
                f"{flag} {spec} holds {len(others) + 1} samples.",
                f"Give the one for your --input, or each output with {flag} NAME=FILE.",
            )
        stored += first
    return stored


def _is_inner(name: str, interface: Interface) -> bool:
    return interface.is_inner(name) or interface.is_inner(module_value(name).path)


def _as_inner(stored: Sequence[Stored]) -> dict[str, np.ndarray]:
    for tensor in stored:
        if tensor.raw:
            raise InputError(
                f"{tensor.path} holds raw bytes, so the shape of '{tensor.name}' is unknown.",
                "Save inner values with numpy.save or numpy.savez.",
            )
    return {tensor.name: tensor.array for tensor in stored}


def _pair_outputs(stored: Sequence[Stored], interface: Interface, flag: str) -> dict[str, Stored]:
    paired, spare = _pair(stored, interface.outputs, "output", flag)
    if spare:
        raise _unknown(spare[0], [slot.name for slot in interface.outputs], "output")
    return paired


def _read(
    spec: str,
    names: Sequence[str],
    role: str,
    notes: list[str],
    runner: str = "",
    hold: Hold = np.asarray,
    beside: Sequence[str] = (),
) -> list[list[Stored]]:
    """`beside`: the other tensors that a folder's files may be named after."""
    name, path = "", spec
    if "=" in spec and not os.path.exists(spec):
        known = [name for name in names if spec.startswith(name + "=")]
        name = max(known, key=len) if known else spec.partition("=")[0]
        path = spec[len(name) + 1 :]
    expanded = os.path.expanduser(path)
    if expanded.startswith("~") and not os.path.exists(expanded):
        raise InputError(
            f"Cannot read {path}: there is no such file, and no such home folder.",
            "Check the user's name, or write the path out.",
        )
    source, is_folder = Path(expanded), os.path.isdir(expanded)
    found: Iterable[list[Stored]]
    found = read_folder(source, role, runner, notes) if is_folder else read_file(source, runner)
    samples: list[list[Stored]] = []
    for sample in found:
        if samples:  # The first stays in memory, since most of the work is done on it.
            sample = [replace(tensor, array=hold(tensor.array)) for tensor in sample]
        alone = len(sample) == 1
        samples.append([_named_from_dump(tensor, names, role, alone=alone) for tensor in sample])
    if not name:
        return gathered(samples, source, [*names, *beside]) if is_folder else samples
    if name not in names:
        raise _unknown(replace(samples[0][0], name=name), names, role)
    named = [[t for t in sample if len(sample) == 1 or t.name == name] for sample in samples]
    if not all(named):
        raise InputError(
            f"{path} holds several arrays, and none is called '{name}'.",
            "Give the file without NAME=.",
        )
    return [[replace(sample[0], name=name)] for sample in named]


def _named_from_dump(tensor: Stored, names: Sequence[str], role: str, *, alone: bool) -> Stored:
    """Gives a trtexec dump the model's name for it. A lone one that fits none gets no name."""
    if (dump := dump_of(tensor.path)) is None:
        return tensor
    unnamed = alone and not (role == "output" and dump.role == "input")
    return replace(tensor, name=tensor_named(dump.name, names) or ("" if unnamed else dump.name))


def _is_whole(stored: Sequence[Stored], names: Sequence[str]) -> bool:
    return len(stored) >= len(names)


def bind(
    stored: list[Stored], interface: Interface, hints: Mapping[str, Hint], notes: list[str]
) -> Sample:
    names = [slot.name for slot in interface.inputs]
    outputs = {slot.name for slot in interface.outputs} - set(names)
    inner: list[Stored] = []
    if is_recording(stored, [*names, *outputs]):
        stored, inner = named_as_in_model(stored, interface.inputs, interface.outputs)
    results = [tensor for tensor in stored if tensor.expected or tensor.name in outputs]
    expected = _pair_outputs(results, interface, "--expected")
    given = [tensor for tensor in stored if tensor not in results]
    paired, spare = _pair(given, interface.inputs, "input", "--input")
    missing = [name for name in names if name not in paired]
    for tensor in spare:
        if tensor.name in interface.weights:
            notes.append(f"Ignored '{tensor.name}': TensorRT takes it from the model's weights.")
        elif missing:
            raise _unknown(tensor, names, "input")
        else:
            notes.append(f"Ignored '{tensor.name}' in {tensor.path}: the model has no such input.")
    if missing:
        in_memory = any(tensor.in_memory for tensor in stored)
        raise InputError(
            f"No value was given for the input '{missing[0]}' beside {_label(stored)}.",
            _IN_PYTHON if in_memory else f"Add --input {missing[0]}=FILE.",
        )
    feeds = {
        slot.name: conform(paired[slot.name], slot, notes, hints.get(slot.name))
        for slot in interface.inputs
    }
    _check_shared_dimensions(feeds, interface.inputs)
    in_order = [name for name in names if not paired[name].name]
    if len(in_order) > 1:
        notes.append(f"Files not named after an input went in this order: {', '.join(in_order)}.")
    return Sample(_label(stored), feeds, _as_expected(expected, interface), inner=_as_inner(inner))


def _label(stored: Sequence[Stored]) -> str:
    """The sample's files, from the folder that the user named. Numbered ones go by their own."""
    labels = []
    for tensor in stored:
        path = tensor.path.parent if is_numbered(tensor.path) else tensor.path
        if tensor.folder and path != tensor.folder:
            labels.append(path.relative_to(tensor.folder).as_posix())
        else:
            labels.append(path.name or str(path))
    return ", ".join(dict.fromkeys(labels))


def _pair(
    stored: Sequence[Stored], slots: Sequence[Slot], role: str, flag: str
) -> tuple[dict[str, Stored], list[Stored]]:
    """By its own name where a tensor has one, then by its file's, and otherwise in order."""
    names = [slot.name for slot in slots]
    paired: dict[str, Stored] = {}
    for tensor in stored:
        if tensor.name in paired:
            raise InputError(f"The {role} '{tensor.name}' is given twice.", "Give it once.")
        if tensor.name in names:
            paired[tensor.name] = tensor
    rest = [tensor for tensor in stored if tensor.name not in names]
    unnamed = [tensor for tensor in rest if _POSITIONAL.fullmatch(tensor.name)]
    spare = [tensor for tensor in rest if tensor not in unnamed]
    free = [name for name in names if name not in paired]
    if unnamed and not any(tensor.name for tensor in unnamed):
        if (by_file := bound_by_name(unnamed, free)) is None:
            raise InputError(
                f"The names of {_label(unnamed)} suggest another order than that of the model's "
                f"{role}s: {', '.join(free)}.",
                f"Name each with {flag} NAME=FILE.",
            )
        paired.update((tensor.name, tensor) for tensor in by_file if tensor.name)
        unnamed = [tensor for tensor in by_file if not tensor.name]
        free = [name for name in free if name not in paired]
    if unnamed and len(unnamed) != len(free):
        raise InputError(
            f"{unnamed[0].path} does not say which {role} it is for, and the model has "
            f"{len(names)}: {', '.join(names) or 'none'}.",
            _IN_PYTHON if unnamed[0].in_memory else f"Name each with {flag} NAME=FILE.",
        )
    if all(tensor.name for tensor in unnamed):
        unnamed.sort(key=lambda tensor: int(tensor.name[4:]))
    paired.update(zip(free, unnamed, strict=False))
    return paired, spare


def _unknown(tensor: Stored, names: Sequence[str], role: str) -> InputError:
    return InputError(
        f"The model has no {role} '{tensor.name}', which is given by {tensor.path}.",
        f"Its {role}s are: {', '.join(names) or 'none'}.",
    )


def _as_expected(stored: Mapping[str, Stored], interface: Interface) -> dict[str, np.ndarray]:
    """Expected values keep their own precision, since they are only compared."""
    expected = {}
    for slot in interface.outputs:
        if (tensor := stored.get(slot.name)) is not None:
            plain = not tensor.raw and tensor.array.dtype.kind in "biuf"
            expected[slot.name] = tensor.array if plain else conform(tensor, slot, [])
    return expected


def _check_shared_dimensions(feeds: Mapping[str, np.ndarray], slots: Sequence[Slot]) -> None:
    sizes: dict[str, tuple[int, str]] = {}
    for slot in slots:
        for dim, size in zip(slot.dims or (), feeds[slot.name].shape, strict=False):
            if isinstance(dim, str) and dim != "?":
                first, owner = sizes.setdefault(dim, (size, slot.name))
                if first != size:
                    raise InputError(
                        f"The model calls a dimension '{dim}' in both '{owner}' and '{slot.name}' "
                        f"({show_shape(slot.dims)}), but it is given as {first} and as {size}.",
                        "TensorRT takes equal names for equal sizes: match them, or rename one.",
                    )
