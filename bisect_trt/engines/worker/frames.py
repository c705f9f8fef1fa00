"""Messages over a pair of byte streams, the same at both ends of a link.

A frame is a JSON header and a payload under one checksum, so that a command which adds to the
stream or changes it breaks the link, and never a tensor. An end with nothing to say sends empty
frames, so that silence can only mean a dropped link.
"""

from __future__ import annotations

import contextlib
import json
import queue
import struct
import zlib
from typing import IO, Any

from .child import in_background

_MARK = b"bTRT"
_PREFIX = struct.Struct("<4sIII")  # The mark, the sizes of header and payload, and the checksum.
_BEATS_A_SILENCE = 10


class DroppedError(Exception):
    """Nothing more will arrive. The message says how that became known."""


class Frames:
    """Neither `send` nor `receive` can be held up for good by the other end."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], silence: float) -> None:
        self._silence = silence
        self._inbox: queue.Queue[tuple[dict[str, Any], bytes] | DroppedError] = queue.Queue()
        self._outbox: queue.Queue[tuple[dict[str, Any], bytes] | None] = queue.Queue()
        in_background(self._read, incoming)
        in_background(self._write, outgoing)

    def send(self, header: dict[str, Any], payload: bytes = b"") -> None:
        self._outbox.put((header, payload))

    def receive(self) -> tuple[dict[str, Any], bytes]:
        while True:
            try:
                frame = self._inbox.get(timeout=self._silence)
            except queue.Empty:
                raise DroppedError(f"nothing came through for {self._silence:g} s") from None
            if isinstance(frame, DroppedError):
                raise frame
            if frame[0]:
                return frame

    def close(self) -> None:
        """Ends the outgoing stream after what has been sent."""
        self._outbox.put(None)

    def _read(self, incoming: IO[bytes]) -> None:
        with incoming:
            try:
                while True:
                    self._inbox.put(_read_frame(incoming))
            except DroppedError as error:
                self._inbox.put(error)

    def _write(self, outgoing: IO[bytes]) -> None:
        with contextlib.suppress(OSError), outgoing:  # The reader notices a closed link.
            while True:
                try:
                    frame = self._outbox.get(timeout=self._silence / _BEATS_A_SILENCE)
                except queue.Empty:
                    frame = ({}, b"")
                if frame is None:
                    return
                header, payload = json.dumps(frame[0]).encode(), frame[1]
                checksum = zlib.crc32(payload, zlib.crc32(header))
                outgoing.write(_PREFIX.pack(_MARK, len(header), len(payload), checksum) + header)
                outgoing.write(payload)
                outgoing.flush()


def _read_frame(incoming: IO[bytes]) -> tuple[dict[str, Any], bytes]:
    def read(size: int) -> bytes:
        with contextlib.suppress(OSError):
            data = incoming.read(size)
            if len(data) == size:
                return data
        raise DroppedError("it was closed")

    mark, header_size, payload_size, checksum = _PREFIX.unpack(read(_PREFIX.size))
    if mark == _MARK:
        header, payload = read(header_size), read(payload_size)
        if zlib.crc32(payload, zlib.crc32(header)) == checksum:
            return json.loads(header), payload
    raise DroppedError("what came through had been changed on the way")
