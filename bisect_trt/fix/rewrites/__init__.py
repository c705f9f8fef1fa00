"""Equivalent ways to write an operator. Every module here without a leading underscore is one.

A module has `OP_TYPES`, a `TITLE` that follows "rewrite NODE", and `rewrite(site)`. That builds the
new nodes, and returns the tensor for each of the node's outputs. It calls `require` on what it
cannot do without. `DOMAINS` says whose operators these are, if they are not ONNX's own.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from bisect_trt.graph.site import Results, Site, require


@dataclass(frozen=True)
class Rewrite:
    """One module. It leaves alone a plugin that only shares its operator's name."""

    OP_TYPES: tuple[str, ...]
    TITLE: str
    DOMAINS: tuple[str, ...]
    build: Callable[[Site], Results]

    def rewrite(self, site: Site) -> Results:
        domain = "" if site.node.domain == "ai.onnx" else site.node.domain
        require(site.node.op_type in self.OP_TYPES and domain in self.DOMAINS)
        return self.build(site)


@functools.cache
def registry() -> dict[str, Rewrite]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = {n: importlib.import_module(f"{__name__}.{n}") for n in names if n[0] != "_"}
    return {
        name: Rewrite(
            module.OP_TYPES, module.TITLE, vars(module).get("DOMAINS", ("",)), module.rewrite
        )
        for name, module in modules.items()
    }
