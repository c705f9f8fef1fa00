"""Where findings, the engine's log and the report go. No file of the user's is overwritten."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from bisect_trt.core import findings
from bisect_trt.errors import InputError
from bisect_trt.report.terminal import make_console
from bisect_trt.system import destinations
from bisect_trt.system.destinations import STDERR, STDOUT, is_stream, leads_to


@dataclass(frozen=True)
class Destination:
    json: Path
    log: Path | None  # None if the JSON goes to a stream, beside which nothing is made.
    fresh: bool  # The JSON file did not exist before.

    def tidy(self) -> None:
        """Removes whichever of our files stayed empty."""
        ours = (self.log, self.json) if self.fresh else (self.log,)
        for path in ours:
            if path and not destinations.holds_something(path):
                destinations.remove(path)


def reserve(model: Path, asked: Path | None) -> Destination:
    with destinations.refusing(asked or Path.cwd(), "--json"):
        if asked is None:
            stem = re.sub(r"[^\w.-]", "_", model.stem)[:100].lstrip(".-") or "model"
            path, fresh = _first_free(Path(), stem, ".findings.json"), True
        else:
            destinations.check_writable(asked, "--json")
            findings.check_replaceable(asked)
            path, fresh = asked, not asked.exists()
            if fresh:
                path.touch()
        name = path.name.removesuffix(".json").removesuffix(".findings")[:200]
        log = None if is_stream(path) else _first_free(path.parent, name, ".findings.log")
        return Destination(path, log, fresh)


def consoles(outputs: Mapping[str, Path | None]) -> tuple[Console, Console]:
    """For progress and for the report: they keep out of the outputs, given by their flags."""
    paths = {flag: path for flag, path in outputs.items() if path}
    for (flag, path), (other, second) in itertools.combinations(paths.items(), 2):
        if os.path.realpath(path) == os.path.realpath(second) and not path.is_char_device():
            raise InputError(f"{flag} and {other} both lead to {path}.", "Give each its own name.")
    taken = {n for n in (STDOUT, STDERR) if any(leads_to(path, n) for path in paths.values())}
    progress = make_console(stderr=True)
    progress.quiet = STDERR in taken and not os.isatty(STDERR)
    return progress, progress if STDOUT in taken else make_console()


def _first_free(folder: Path, stem: str, suffix: str) -> Path:
    for count in itertools.count(1):
        path = folder / (f"{stem}{suffix}" if count == 1 else f"{stem}-{count}{suffix}")
        try:
            path.touch(exist_ok=False)  # A link under a name of our choosing counts as taken.
        except FileExistsError:
            continue
        return path
    raise AssertionError
