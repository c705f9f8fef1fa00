"""Finds where an ONNX file's weights lie, so that equal ones are recognised in any file.

This follows protobuf's wire format, since a parser gives no offsets and copies every weight.
"""

from __future__ import annotations

import mmap
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx

from bisect_trt.graph.weights import INLINE_BYTES, byte_size, is_external
from bisect_trt.graph.wire_format import fields


@dataclass(frozen=True)
class Layout:
    inline: list[range] = field(default_factory=list)  # In the model's own file, in order.
    external: dict[str, set[range]] = field(default_factory=dict)  # By the name of their file.


def layout_of(model: Path) -> Layout:
    layout = Layout()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        _search(data, range(len(data)), onnx.ModelProto.DESCRIPTOR, layout)
    return layout


def _search(data: mmap.mmap, message: range, kind: Any, layout: Layout) -> None:
    for number, span in fields(data, message):
        if (described := kind.fields_by_number.get(number)) is None:
            continue
        inner, large = described.message_type, len(span) >= INLINE_BYTES
        if inner is None:
            if large:
                layout.inline.append(span)
        elif described.name == "external_data":
            _note_external(onnx.TensorProto.FromString(data[message.start : message.stop]), layout)
        elif large or data.find(b"location", span.start, span.stop) >= 0:
            _search(data, span, inner, layout)


def _note_external(tensor: onnx.TensorProto, layout: Layout) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    written = PureWindowsPath(location)  # Reads both kinds of separator.
    # No engine reads a file outside the model's folder, so none is sent.
    if is_external(tensor) and location and not written.anchor and ".." not in written.parts:
        offset, length = (_whole(entries.get(key, "")) for key in ("offset", "length"))
        span = range(offset, offset + max(length, byte_size(tensor)))
        layout.external.setdefault(location, set()).add(span)


def _whole(text: str) -> int:
    try:
        return max(int(text), 0)
    except ValueError:  # The engine will refuse the model, with its own error.
        return 0
