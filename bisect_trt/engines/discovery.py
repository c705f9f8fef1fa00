"""Which packages an interpreter has, found without importing them."""

from __future__ import annotations

import json
import subprocess

from bisect_trt.engines.host import HERE, Host, run_to_end
from bisect_trt.engines.table import ENGINES
from bisect_trt.errors import InputError, UnfitError

_MODULES = {name: kind.module for name, kind in ENGINES.items() if kind.module}
_PROBE = """
import importlib.metadata as m, importlib.util as u, json, os, sys
sys.path[:] = filter(None, sys.path)
found = {n: "" for n in ("tensorrt", "tensorrt_rtx", "polygraphy", "numpy") if u.find_spec(n)}
for name in ("onnxruntime", "onnxruntime-gpu", "polygraphy", "numpy"):
    try:
        found[name] = m.version(name)
    except m.PackageNotFoundError:
        pass
for name in ("tensorrt", "tensorrt_rtx", "onnxruntime"):
    spec = u.find_spec(name)
    if spec and spec.origin:  # A wheel unpacked by hand has no recorded version, only a date.
        found["installed " + name] = str(os.stat(spec.origin).st_mtime_ns)
print("\\n" + json.dumps(found))
"""
INSTALL_TENSORRT = (
    "Name the interpreter that has your TensorRT with --python PATH, here or behind --via COMMAND, "
    "or run `pip install '.[rtx]'` in the checkout. `--candidate onnxruntime` needs neither."
)


def packages_of(python: str, host: Host = HERE) -> dict[str, str]:
    """Names, with versions where these are known."""
    hint = "Give --python the path of a Python interpreter, 3.8 or later."
    try:
        answer = run_to_end(host, [python, "-B", "-c", _PROBE], timeout=120)
        return dict(json.loads(answer.stdout.splitlines()[-1]))
    except OSError as error:
        raise InputError(f"Cannot start {host.title(python)}: {error.strerror}.", hint) from error
    except (subprocess.TimeoutExpired, IndexError, ValueError, TypeError) as error:
        raise InputError(f"{host.title(python)} does not answer as Python does.", hint) from error


def tensorrt_flavours(packages: dict[str, str]) -> list[str]:
    return [name for name, module in _MODULES.items() if module in packages]


def choose_candidate(asked: str | None, python: str, host: Host = HERE) -> str:
    if asked is not None and asked not in _MODULES:
        return asked
    packages, title = packages_of(python, host), host.title(python)
    flavours = [name for name in tensorrt_flavours(packages) if asked in (None, name)]
    if not flavours:
        raise UnfitError(f"{title} has no {asked or 'TensorRT'}.", INSTALL_TENSORRT)
    if len(flavours) > 1:
        raise InputError(
            "Both TensorRT and TensorRT-RTX are installed.",
            "Choose with --candidate tensorrt or --candidate tensorrt-rtx.",
        )
    if "numpy" not in packages:
        raise UnfitError(
            f"{title} has TensorRT but no numpy.", f"Run `{python} -m pip install numpy`."
        )
    return flavours[0]
