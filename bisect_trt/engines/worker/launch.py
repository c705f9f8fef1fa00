"""A worker's entry point: `python launch.py ADAPTER REPLY_CHANNEL`."""

from __future__ import annotations

import importlib
import os
import sys
import types


def main() -> None:
    adapter, channel = sys.argv[1:3]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]

    # Putting our site-packages on the path would shadow this interpreter's own packages.
    package = types.ModuleType("bisect_trt")
    package.__path__ = [os.path.dirname(os.path.dirname(here))]
    sys.modules["bisect_trt"] = package

    importlib.import_module("bisect_trt.engines.worker.serve").serve(adapter, int(channel))


if __name__ == "__main__":
    main()
