"""Which release this is, what a test has planted, and what all bound classes share."""

import json
import os
from pathlib import Path

FOLDER = Path(os.environ["STANDIN_FOLDER"])


def settings():
    return json.loads((FOLDER / "settings.json").read_text())


VERSION = settings()["release"]
RELEASE = tuple(map(int, VERSION.split(".")[:2]))
SINCE_10 = RELEASE >= (10, 0)
WEAK_TYPING = RELEASE < (11, 0)  # With it went precision flags and the algorithm selector.
EDITABLE_CACHE = RELEASE >= (10, 8)
UNFUSED_TENSORS = RELEASE >= (10, 12)


class Bound:
    """Like a pybind11 object, it takes no attribute that its class does not declare."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        super().__setattr__(name, value)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def field(name):
    """A read-only property."""
    return property(lambda self: getattr(self, name))
