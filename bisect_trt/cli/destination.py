"""Where findings and the engine's log are written. No file of the user's is overwritten."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from bisect_trt import findings
from bisect_trt.errors import InputError


@dataclass(frozen=True)
class Destination:
    json: Path
    log: Path
    fresh: bool  # The JSON file did not exist before.

    def tidy(self) -> None:
        """Removes whichever of our files stayed empty."""
        for path in (self.log, self.json) if self.fresh else (self.log,):
            if path.exists() and not path.stat().st_size:
                path.unlink()


def reserve(model: Path, asked: Path | None) -> Destination:
    try:
        if asked is None:
            stem = re.sub(r"[^\w.-]", "_", model.stem)[:100].lstrip(".-") or "model"
            path, fresh = _first_free(Path(), stem, ".findings.json"), True
        else:
            path, fresh = asked, not asked.exists()
            findings.check_replaceable(asked)
            if fresh:
                path.touch()
        name = path.name.removesuffix(".json").removesuffix(".findings")
        return Destination(path, _first_free(path.parent, name, ".findings.log"), fresh)
    except OSError as error:
        raise InputError(
            f"Cannot write the findings to {asked or 'this folder'}: {error.strerror}.",
            "Name another place with --json FILE.",
        ) from error


def _first_free(folder: Path, stem: str, suffix: str) -> Path:
    for count in itertools.count(1):
        path = folder / (f"{stem}{suffix}" if count == 1 else f"{stem}-{count}{suffix}")
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        return path
    raise AssertionError
