"""What we say of an exception that nothing expected: a bug of ours, never a fault in the model."""

from __future__ import annotations

import os
import tempfile
import traceback

import bisect_trt
from bisect_trt.errors import InconclusiveError, first_line


def own_error(error: BaseException) -> InconclusiveError:
    """Saves the traceback, under a name that no removal of scratch folders matches."""
    what = f"{type(error).__name__}: {first_line(error, 120)}"
    problem = f"This is a bug in bisect-trt, not in your model ({what})."
    try:
        descriptor, path = tempfile.mkstemp(".txt", "bisect_trt-traceback-")
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            print(f"bisect-trt {bisect_trt.__version__}", file=file)
            traceback.print_exception(error, file=file)
    except OSError as failure:
        return InconclusiveError(problem, f"Its traceback could not be saved: {failure.strerror}.")
    return InconclusiveError(problem, f"Please report it, with the traceback saved in {path}")
