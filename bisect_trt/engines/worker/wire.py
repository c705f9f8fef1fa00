"""How tensors cross between processes: raw bytes in one file, described by a JSON manifest."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import IO, Any, Callable, Mapping, NamedTuple

import numpy as np

_ALIGNMENT = 64
MAP_FROM_BYTES = 1 << 20


class Raw(NamedTuple):
    """A tensor of a type that plain NumPy lacks, such as BF16 or FP8."""

    data: np.ndarray
    dtype: str
    shape: tuple


def numpy_dtype(name: str) -> np.dtype | None:
    try:
        dtype = np.dtype(name)
    except TypeError:
        return None
    return dtype if dtype.isbuiltin == 1 else None


class Writer:
    """Appends tensors as they arrive, so that they need not all be in memory at once."""

    def __init__(self, path: str) -> None:
        self.manifest: dict[str, Any] = {"path": path, "tensors": {}}
        self._file = open(path, "wb")  # noqa: SIM115

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, name: str, tensor: np.ndarray | Raw) -> None:
        entry: dict[str, Any] = {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
        array = tensor.data if isinstance(tensor, Raw) else np.asarray(tensor)
        if array.dtype.kind in "OU":
            entry["strings"] = [str(item) for item in array.ravel()]
        else:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            entry.update(offset=self._file.tell(), size=array.nbytes)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.manifest["tensors"][name] = entry


def write(path: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    with Writer(path) as writer:
        for name, tensor in tensors.items():
            writer.add(name, tensor)
    return writer.manifest


def map_plainly(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read(
    manifest: Mapping[str, Any],
    resolve: Callable[[str], np.dtype | None] = numpy_dtype,
    map_file: Callable[[IO[bytes]], mmap.mmap] = map_plainly,
    hold: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> dict[str, Any]:
    """Reads the tensors and removes their file, whose space lasts as long as the arrays.

    A large file is mapped. The bytes of a small one are read, and kept by `hold`.
    """
    path = manifest["path"]
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size >= MAP_FROM_BYTES:
            everything = np.frombuffer(map_file(file), np.uint8)
        else:
            everything = hold(np.fromfile(file, np.uint8))
            everything.flags.writeable = False
    with contextlib.suppress(OSError):  # Windows keeps a mapped file until the folder goes.
        os.remove(path)

    tensors: dict[str, Any] = {}
    for name, entry in manifest["tensors"].items():
        shape = tuple(entry["shape"])
        if "strings" in entry:
            tensors[name] = np.array(entry["strings"], dtype=object).reshape(shape)
            continue
        data = everything[entry["offset"] : entry["offset"] + entry["size"]]
        dtype = resolve(entry["dtype"])
        tensors[name] = (
            Raw(data, entry["dtype"], shape) if dtype is None else data.view(dtype).reshape(shape)
        )
    return tensors
