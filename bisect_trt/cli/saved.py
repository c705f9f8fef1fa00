"""Takes a run up again from its findings file."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from bisect_trt.core import findings
from bisect_trt.core.findings import Findings
from bisect_trt.core.options import FLAGS, Request, flag_of, parse_flags
from bisect_trt.engines.keys import file_digest
from bisect_trt.errors import InputError


def resume(given: Request) -> tuple[Request, Findings | None]:
    """`given.model` is the file. Flags that are given now win over those that it holds."""
    path = given.model
    saved = findings.load(path)
    model = Path(saved.model.get("path", ""))
    if "\0" in str(model) or not model.is_file():
        raise InputError(
            f"{path} is about the model '{model}', which is not there.",
            "Run `fix` in the folder where it was diagnosed, or give it the model itself.",
        )
    if file_digest(model) != saved.model.get("sha256"):
        raise InputError(f"{model} has changed since {path} was saved.", "Give `fix` the model.")
    if saved.flags is None and not given.inputs:
        raise InputError(f"{path} does not hold the flags of its run.", "Give them again.")

    earlier = parse_flags(model, saved.flags or (), f"The flags in {path}")
    earlier = dataclasses.replace(earlier, build_only=False)  # A fix is verified by running it.
    now = given.changes()
    for name, flag in FLAGS.items():
        if flag.runs_code and getattr(earlier, name) and name not in now:
            raise InputError(
                f"The run used {flag_of(name)}, which is never taken from a file.", "Give it again."
            )
    kept = {name: value for name, value in earlier.changes(saved=True).items() if name not in now}
    request = dataclasses.replace(given, model=model, **kept)
    asks_more = now.keys() & {"float_model", "max_error", "calib"}
    if asks_more or not saved.findings:
        return request, None  # The model is diagnosed again.
    return request, saved
