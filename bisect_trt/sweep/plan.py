"""Reads a folder or a TOML file into rows: one for each model under each of its settings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_trt.core.options import (
    DEFAULTS,
    check_build_only,
    flag_of,
    parse_flags,
    with_values_joined,
    without_secrets,
)
from bisect_trt.errors import InputError, first_line
from bisect_trt.inputs.files import SUFFIXES
from bisect_trt.inputs.trtexec import own_flags

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PRECISIONS = ("as-is", "fp16", "bf16")
_LISTS = ("inputs", "precisions", "pythons", "flags")
_BOUNDS = ("min", "opt", "max")
_MOST_TOML_BYTES = 1 << 24
_MOST_ROWS = 100_000
_SEE = "See docs/guides/sweep.md."
BUILD_ONLY = "--build-only"


@dataclass(frozen=True)
class Row:
    """Paths are relative to the sweep's own folder, so that two machines' sweeps compare."""

    model: str
    input: str = ""
    precision: str = "as-is"
    profile: tuple[str, ...] = ()  # As flags.
    python: str = ""
    flags: tuple[str, ...] = ()

    def arguments(self) -> list[str]:
        chosen = {"input": self.input, "python": self.python}
        arguments = [f"--{flag}={value}" for flag, value in chosen.items() if value]
        if self.precision != "as-is":
            arguments.append(f"--{self.precision}")
        return [*arguments, *self.profile, *self.flags]

    def as_saved(self, folder: Path = Path()) -> Row:
        """As results hold it. A trtexec line keeps its settings, which tell two rows apart."""
        words = with_values_joined(self.flags, ["--via", "--trtexec"])
        flags = list(without_secrets(words))
        for place, word in enumerate(words):
            name, _, line = word.partition("=")
            if name == "--trtexec":
                with contextlib.suppress(InputError):  # The row's own run will report that.
                    flags[place] = f"{name}={own_flags(line, folder / self.model)}"
        return dataclasses.replace(self, flags=tuple(flags))

    def setting(self) -> str:
        """What sets it apart from the model's other rows, leaving aside the interpreter."""
        precision = "" if self.precision == "as-is" else self.precision
        return " ".join(filter(None, (self.input, precision, *self.profile)))

    @property
    def build_only(self) -> bool:
        return BUILD_ONLY in self.flags

    def title(self) -> str:
        """The setting as a report gives it, so that a build is never taken for a full check."""
        return f"{self.setting()} (build only)".lstrip() if self.build_only else self.setting()


@dataclass(frozen=True)
class Plan:
    folder: Path
    rows: tuple[Row, ...]
    left_out: tuple[str, ...] = ()  # The file's flags that --build-only has no use for.

    @functools.cached_property
    def saved(self) -> dict[Row, Row]:
        """Each row as results hold it."""
        return {row: row.as_saved(self.folder) for row in self.rows}


def read_plan(
    source: Path, precisions: Sequence[str], pythons: Sequence[str], flags: Sequence[str]
) -> Plan:
    """The arguments are from the command line. The first two replace the file's; flags add."""
    folder = source if source.is_dir() else source.parent
    settings = {"model": [{"path": "**/*.onnx"}]} if source.is_dir() else _read_toml(source)
    models = settings.pop("model", None)
    _check_table(settings, source, "the top level", ())
    if not isinstance(models, list) or not models:
        raise InputError(f"{source} has no [[model]] table.", _SEE)
    interpreters = [
        os.path.abspath(p) if os.sep in p and not has_via(flags) else p for p in pythons
    ]
    overrides = {"precisions": list(precisions), "pythons": interpreters}

    rows: dict[Row, None] = {}
    left_out: dict[str, None] = {}
    for position, entry in enumerate(models, 1):
        _check_table(entry, source, f"model {position}", ("path",))
        merged = {**settings, **entry, **{key: value for key, value in overrides.items() if value}}
        own = [*settings.get("flags", ()), *entry.get("flags", ())]
        if BUILD_ONLY in (*flags, *entry.get("flags", ())):
            own, dropped = _for_a_build(own)
            left_out.update(dict.fromkeys(dropped))
        merged["flags"] = [*own, *flags]
        rows.update(dict.fromkeys(itertools.islice(_rows(folder, merged), _MOST_ROWS + 1)))
        if len(rows) > _MOST_ROWS:
            raise InputError(f"{source} makes over {_MOST_ROWS:,} rows.", "Split it.")
    for row in {dataclasses.replace(row, model="", input="") for row in rows}:
        check_build_only(parse_flags(Path(), row.arguments(), "The sweep's flags"))
    return Plan(folder.absolute(), tuple(rows), tuple(left_out))


def has_via(flags: Sequence[str]) -> bool:
    return any(flag.partition("=")[0] == "--via" for flag in flags)


def _for_a_build(flags: list[str]) -> tuple[list[str], list[str]]:
    """Those to keep, and those about values: one file serves runners with and without a GPU."""
    request = parse_flags(Path(), flags, "The sweep's flags")
    unset: dict[str, Any] = {name: DEFAULTS[name] for name in request.about_values()}
    kept = list(dataclasses.replace(request, **unset).flags()) if unset else flags
    return kept, list(map(flag_of, unset))


def _rows(folder: Path, entry: Mapping[str, Any]) -> Iterator[Row]:
    pattern = entry["path"]
    is_pattern = not os.path.lexists(folder / pattern) and any(mark in pattern for mark in "*?[")
    models = (
        sorted(glob.glob(pattern, root_dir=folder, recursive=True)) if is_pattern else [pattern]
    )
    models = [model for model in models if not model.endswith(".neighbourhood.onnx")]
    if not models:
        raise InputError(f"No model in {folder} matches '{pattern}'.", "Check the path.")
    profiles = [
        tuple(f"--{bound}-shapes={profile[bound]}" for bound in _BOUNDS if bound in profile)
        for profile in entry.get("profiles", ())
    ]
    for model in models:
        for sample, precision, profile, python in itertools.product(
            entry.get("inputs") or _inputs_beside(folder, Path(model)) or [""],
            entry.get("precisions") or ["as-is"],
            profiles or [()],
            entry.get("pythons") or [""],
        ):
            yield Row(
                Path(model).as_posix(), sample, precision, profile, python, tuple(entry["flags"])
            )


def _inputs_beside(folder: Path, model: Path) -> list[str]:
    """Those named after the model. Failing that, the folder's arrays that are no other model's."""
    try:
        files = sorted((folder / model).parent.iterdir())
    except OSError:
        return []
    tensors = [f for f in files if f.suffix in SUFFIXES and not f.name.endswith(".findings.json")]
    stems = {file.stem for file in files if file.suffix == ".onnx"}
    found = [f for f in tensors if f.stem == model.stem and f.suffix not in (".bin", ".json")]
    if not found:
        found = [f for f in tensors if f.suffix in (".npy", ".npz") and f.stem not in stems]
        found += [f for f in files if f.name.startswith("test_data_set_")]
    return [(model.parent / file.name).as_posix() for file in found]


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_TOML_BYTES:
            raise ValueError("it is over 16 MiB")
        content = path.read_bytes()
        # PowerShell writes UTF-16, and Notepad a byte-order mark.
        wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(content.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {first_line(error)}.",
            f"Give a folder or a TOML file. {_SEE}",
        ) from error


def _check_table(table: Any, source: Path, where: str, required: Sequence[str]) -> None:
    def check(holds: object, complaint: str) -> None:
        if not holds:
            raise InputError(f"In {source}, {where} {complaint}.", _SEE)

    def is_text(value: Any) -> bool:
        return isinstance(value, str) and "\0" not in value

    check(isinstance(table, dict), "is not a table")
    for key in required:
        check(is_text(table.get(key)) and table[key], f"needs `{key}`, as text")
    for key, value in table.items():
        check(key in (*_LISTS, "profiles", *required), f"has the unknown key `{key}`")
        if key in _LISTS:
            check(
                isinstance(value, list) and all(map(is_text, value)),
                f"needs a list of text for `{key}`",
            )
    check(
        set(table.get("precisions", ())) <= set(PRECISIONS),
        f"has a precision that is not one of {', '.join(PRECISIONS)}",
    )
    for flag in ("--via", "--judge"):
        given = any(each.partition("=")[0] == flag for each in table.get("flags", ()))
        check(not given, f"has {flag}, which is never taken from a file")
    profiles = table.get("profiles", [])
    check(
        isinstance(profiles, list)
        and all(isinstance(p, dict) and set(p) <= set(_BOUNDS) for p in profiles)
        and all(is_text(shapes) for profile in profiles for shapes in profile.values()),
        "needs `profiles` as a list of tables with min, opt and max",
    )
