"""A worker's entry point: `python launch.py POLYGRAPHY_PARENT ADAPTER REPLY_CHANNEL`."""

from __future__ import annotations

import importlib
import os
import sys
import types
from importlib.machinery import ModuleSpec, PathFinder


class OurPolygraphy:
    """Finds Polygraphy in one folder, ahead of any that this interpreter has."""

    def __init__(self, parent: str) -> None:
        self._parent = parent

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._parent]) if name == "polygraphy" else None


def main() -> None:
    polygraphy, adapter, channel = sys.argv[1:4]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]

    # Putting our site-packages on the path would shadow this interpreter's own packages.
    package = types.ModuleType("bisect_trt")
    package.__path__ = [os.path.dirname(os.path.dirname(here))]
    sys.modules["bisect_trt"] = package
    sys.meta_path.insert(0, OurPolygraphy(polygraphy))

    importlib.import_module("bisect_trt.engines.worker.serve").serve(adapter, int(channel))


if __name__ == "__main__":
    main()
