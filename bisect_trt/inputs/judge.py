"""The user's own function that says whether an output is good enough."""

from __future__ import annotations

import functools
import pkgutil
import runpy
import sys
from pathlib import Path

import numpy as np

from bisect_trt.errors import InputError, first_line
from bisect_trt.numerics.compare import Judge

_HOW = "Write --judge module:function or file.py:function, for a function(name, expected, actual)."


def load_judge(name: str) -> Judge:
    """A module is also looked for in the current folder, as `python -m` would."""
    where, _, function = name.rpartition(":")
    if not where or not function:
        raise InputError(f"The judge '{name}' names no function.", _HOW)
    is_file = where.endswith(".py")
    folder = str(Path(where).absolute().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        found = runpy.run_path(where)[function] if is_file else pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load the judge '{name}': {_said(error)}.", _HOW) from error
    finally:
        sys.path.remove(folder)
    if not callable(found):
        raise InputError(f"The judge '{name}' is not a function.", _HOW)
    return functools.partial(_guarded, name, on_copies(found))


def located(name: str) -> str:
    """The same judge, named so that it is found from any folder."""
    load_judge(name)
    where, _, function = name.rpartition(":")
    file = Path(where if where.endswith(".py") else f"{where.replace('.', '/')}.py")
    return f"{file.absolute()}:{function}" if file.is_file() else name


def on_copies(judge: Judge) -> Judge:
    """A judge that works in place must not change the values that the search goes on with."""
    return lambda name, expected, actual: bool(judge(name, expected.copy(), actual.copy()))


def _guarded(title: str, judge: Judge, name: str, expected: np.ndarray, actual: np.ndarray) -> bool:
    try:
        return judge(name, expected, actual)
    except (Exception, SystemExit) as error:
        hint = "It is given an output's name and two arrays, and must return True or False."
        raise InputError(f"The judge '{title}' fails on '{name}': {_said(error)}.", hint) from error


def _said(error: BaseException) -> str:
    return first_line(f"{type(error).__name__}: {error}")
