"""Finds the samples in a folder and its subfolders. No file in it is passed over in silence."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bisect_trt.errors import InputError
from bisect_trt.inputs.dumps import dump_of
from bisect_trt.inputs.files import SUFFIXES, Stored, is_tensor_file, read_file

_NUMBERED = re.compile(r"(input|output)_\d+\.pb")  # As in ONNX's test data sets.


def read_folder(folder: Path, role: str, runner: str, notes: list[str]) -> Iterator[list[Stored]]:
    """Each sample, read when it is asked for. `role` is "input" or "output"."""
    unread: list[Path] = []
    empty = True
    for files in _files_by_folder(folder, unread):
        for sample in _samples_in(files, role, runner, unread):
            empty = False
            yield [replace(tensor, folder=folder) for tensor in sample]
    if empty:
        raise InputError(
            f"The folder {folder} holds no samples.", f"Samples end in {', '.join(SUFFIXES)}."
        )
    if unread:
        count = "1 file" if len(unread) == 1 else f"{len(unread):,} files"
        example = unread[0].relative_to(folder)
        notes.append(f"Left out {count} in {folder} with no {role} to read, such as {example}.")


def files_in(path: Path) -> list[Path]:
    """Every file that may be read, if this path is given for tensors."""
    if not os.path.isdir(path):
        return [path]
    return [file for files in _files_by_folder(path, []) for file in files]


def is_numbered(file: Path) -> bool:
    return bool(_NUMBERED.fullmatch(file.name))


def _samples_in(
    files: list[Path], role: str, runner: str, unread: list[Path]
) -> Iterator[list[Stored]]:
    """Of one folder. Its dumps are one sample, and so are its numbered files."""
    dumps, numbered, single = [], [], []
    for file in files:
        dump, number = dump_of(file), _NUMBERED.fullmatch(file.name)
        if dump and dump.role == role:
            dumps.append(file)
        elif number and role in (number[1], "input"):
            numbered.append(file)
        elif dump or number:
            unread.append(file)
        else:
            single.append(file)
    if dumps:
        yield [read_file(file)[0][0] for file in dumps]
    if numbered:
        yield [_numbered(file, position, role) for position, file in enumerate(numbered)]
    for file in single:
        yield from read_file(file, runner)


def _numbered(file: Path, position: int, role: str) -> Stored:
    """One with no name inside goes by its number, even if the model has an input so named."""
    tensor = read_file(file)[0][0]
    expected = not file.name.startswith(role)
    return replace(tensor, name=tensor.name or f"arr_{position}", expected=expected)


def _files_by_folder(top: Path, unread: list[Path]) -> Iterator[list[Path]]:
    """The tensor files of each folder. Links are followed, but none leads round in a circle."""
    waiting = [(top, frozenset[str]())]
    while waiting:
        folder, above = waiting.pop()
        if (real := os.path.realpath(folder)) in above:
            continue
        try:
            entries = sorted(folder.iterdir(), key=_natural)
        except OSError as error:
            raise InputError(
                f"Cannot read the folder {folder}: {error.strerror}.", "Check its permissions."
            ) from error
        files, subfolders = [], []
        for entry in entries:
            if entry.name.startswith("."):
                unread.append(entry)
            elif os.path.isdir(entry):
                subfolders.append((entry, above | {real}))
            elif is_tensor_file(entry):
                files.append(entry)
            else:
                unread.append(entry)
        yield files
        waiting += reversed(subfolders)


def _natural(path: Path) -> list[tuple[int, str]]:
    parts = re.split(r"([0-9]+)", path.name)
    return [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(parts)]
