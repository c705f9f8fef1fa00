"""Protobuf's wire format, for what its library cannot do: find fields, and write in pieces."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import Any

_VARINT, _LENGTH_FIRST = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_LONGEST_VARINT = 10
Bytes = mmap.mmap | memoryview


def fields(data: Bytes, message: range) -> Iterator[tuple[int, range]]:
    """The number and place of each field that holds text, bytes or another message.

    Raises ValueError or IndexError where the bytes are no message.
    """
    at = message.start
    while at < message.stop:
        tag, at = _varint(data, at)
        if tag >> 3 == 0 or tag & 7 not in (_VARINT, _LENGTH_FIRST, *_FIXED_BYTES):
            raise ValueError("no field starts here")
        if tag & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[tag & 7]
            continue
        value, at = _varint(data, at)
        if tag & 7 == _LENGTH_FIRST:
            yield tag >> 3, range(at, at + value)
            at += value


def nests_deeper(data: Bytes, message: range, kind: Any, inner: Any, limit: int) -> bool:
    """Whether over `limit` messages of the kind `inner` lie one inside the other."""
    waiting = [(message, kind, 0)]
    while waiting:
        message, kind, depth = waiting.pop()
        if depth > limit:
            return True
        for number, span in fields(data, message):
            field = kind.fields_by_number.get(number)
            if field is not None and field.message_type is not None:
                deeper = depth + 1 if field.message_type is inner else depth
                waiting.append((span, field.message_type, deeper))
    return False


def field_head(number: int, size: int) -> bytes:
    """What comes before a field's `size` bytes."""
    return _as_varint(number << 3 | _LENGTH_FIRST) + _as_varint(size)


def _as_varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def _varint(data: Bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(_LONGEST_VARINT):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("a number does not end")
