"""Copies files over a link as blocks that are named by their hash, and sends no block twice.

Blocks are counted from the start of each weight. So a weight is the same blocks in the user's file,
in our weights file and in any experiment that holds it inline.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from bisect_trt.engines.via.layout import layout_of
from bisect_trt.engines.via.link import Link

_BLOCK_BYTES = 1 << 20
# Blocks that are not weights, such as inputs, are often sent again. But a search makes ever more of
# them, so the other side keeps only this much, and forgets the oldest.
_MOST_PASSING_BYTES = 1 << 28


class Files:
    """Our files on the other side. `check` may raise, to end a transfer that takes too long."""

    def __init__(self, link: Link, check: Callable[[], None]) -> None:
        self._link = link
        self._check = check
        self._sending = threading.Lock()
        self._weights: set[str] = set()
        self._passing: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._placed: dict[str, tuple[object, set[range]]] = {}

    def send(self, source: Path, target: str, parts: Iterable[range] = ()) -> None:
        """`parts` lie in order, and are likely to be found in other files too."""
        self._send(source, target, dict.fromkeys(_cut(source, parts), False))

    def send_model(self, source: Path, target: str, weights_folder: Path) -> None:
        """Of its external files, only the parts that it refers to are put beside `target`."""
        layout = layout_of(source)
        inline = set(layout.inline)
        self._send(source, target, {span: span in inline for span in _cut(source, layout.inline)})
        for location, spans in layout.external.items():
            file = weights_folder / location
            if file.is_file():
                self._send_weights(file, f"{target.rpartition('/')[0]}/{location}", spans)

    def fetch(self, source: str, target: Path) -> bool:
        """False if there is no such file."""
        size = self._link.call("size", path=source)
        if size is None:
            return False
        reads = (
            {"call": "read", "path": source, "offset": offset, "size": _BLOCK_BYTES}
            for offset in range(0, size, _BLOCK_BYTES)
        )
        with target.open("wb") as file:
            for block in self._link.call_all(reads):
                self._check()
                file.write(block)
        return True

    def _send_weights(self, source: Path, target: str, spans: set[range]) -> None:
        status = source.stat()
        version = (status.st_ino, status.st_size, status.st_ctime_ns)
        earlier, placed = self._placed.get(target, (None, set()))
        placed = placed if earlier == version else set()
        if missing := sorted(spans - placed, key=lambda span: span.start):
            self._send(source, target, dict.fromkeys(missing, True))
            self._placed[target] = (version, placed | spans)

    def _send(self, source: Path, target: str, spans: dict[range, bool]) -> None:
        """`spans` says of each part whether it is a weight."""
        with self._sending:
            try:
                for _ in self._link.call_all(self._calls(source, target, spans)):
                    pass  # Only a failure matters.
            except BaseException:  # It is not known which blocks arrived.
                self._weights.clear()
                self._passing.clear()
                raise
            excess, stale = sum(self._passing.values()) - _MOST_PASSING_BYTES, []
            while excess > 0:
                digest, size = self._passing.popitem(last=False)
                excess -= size
                stale.append(digest)
            self._link.post("forget", digests=stale)

    def _calls(
        self, source: Path, target: str, spans: dict[range, bool]
    ) -> Iterator[dict[str, Any]]:
        yield {"call": "create", "path": target, "size": source.stat().st_size}
        with source.open("rb") as file:
            for span, is_weight in spans.items():
                for offset in span[::_BLOCK_BYTES]:
                    self._check()
                    file.seek(offset)
                    if not (block := file.read(min(_BLOCK_BYTES, span.stop - offset))):
                        break
                    digest = hashlib.sha256(block).hexdigest()
                    if not self._remember(digest, len(block), is_weight=is_weight):
                        yield {"call": "keep", "digest": digest, "payload": block}
                    yield {"call": "place", "path": target, "offset": offset, "digest": digest}

    def _remember(self, digest: str, size: int, *, is_weight: bool) -> bool:
        """Records that the other side is to have the block, and says whether it had it already."""
        if digest in self._weights:
            return True
        had = self._passing.pop(digest, None) is not None
        if is_weight:
            self._weights.add(digest)
        else:
            self._passing[digest] = size
        return had


def _cut(file: Path, parts: Iterable[range]) -> list[range]:
    """The whole file: the parts, and what lies between them."""
    edges = [0, *(edge for part in parts for edge in (part.start, part.stop)), file.stat().st_size]
    return [range(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]
