"""Equivalent ways to write an operator. Every module here without a leading underscore is one.

A rewrite has `OP_TYPES`, a `TITLE` that follows "rewrite NODE", and `rewrite(site)`. That builds
the new nodes, and returns the last one's result. It calls `require` on what it cannot do without.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import Protocol

from bisect_trt.fix.site import Site


class Rewrite(Protocol):
    OP_TYPES: tuple[str, ...]
    TITLE: str

    def rewrite(self, site: Site) -> str: ...


def registry() -> dict[str, Rewrite]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names if name[0] != "_"}
