"""Reads tensors from the files that people save them in. Nothing here unpickles."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import math
import os
import re
import struct
import tokenize
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from bisect_trt.errors import InputError, UnfitError, first_line
from bisect_trt.inputs.dumps import dump_of
from bisect_trt.system.limits import MAX_JSON_BYTES, MAX_MODEL_FILE_BYTES, check_tensor_size

SUFFIXES = (".npy", ".npz", ".pb", ".bin", ".raw", ".dat", ".json", ".safetensors")
_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth")
_OTHER_FORMATS = (
    ".h5",
    ".hdf5",
    ".mat",
    ".tensor",
    ".tfrecord",
    ".tfrecords",
    ".arrow",
    ".parquet",
)
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_NUMPY_MAGIC = b"\x93NUMPY"
_SAFETENSORS_TYPES = {
    **{f"{kind.upper()}{8 * n}": f"<{kind}{n}" for kind in "fiu" for n in (1, 2, 4, 8)},
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
_SAVE_AGAIN = "Save it again with numpy.save or numpy.savez."


@dataclass(frozen=True, eq=False)
class Stored:
    """One tensor as its file holds it."""

    name: str  # Empty if the file gives none.
    array: np.ndarray
    path: Path
    raw: bool = False  # Bytes, with no type or shape.
    expected: bool = False  # Its file says that it is an output.
    untyped: bool = False  # Written as text, so its type is ours to choose.
    in_memory: bool = False  # From a caller in Python, to whom advice about flags is no use.
    folder: Path | None = None  # The one that the user named, if it was found in one.


def read_file(path: Path, runner: str = "") -> list[list[Stored]]:
    """Its samples: one, except in Polygraphy's JSON.

    Of several runners in Polygraphy's results, the first whose name starts with `runner` is read.
    """
    try:
        samples = _read_by_format(path, runner)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except MemoryError as error:
        raise UnfitError(
            f"{path} has {path.stat().st_size / 2**30:,.1f} GiB, and reading it takes more memory "
            "than this machine has free.",
            "Give a smaller input.",
        ) from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is truncated or damaged: {first_line(error, 120)}.", "Save it again."
        ) from error
    if not samples or not all(samples):
        raise InputError(
            f"{path} holds {'a sample with no tensors' if samples else 'no samples'}.",
            "Save it again, from a run that has at least one iteration and one tensor.",
        )
    return samples


def is_tensor_file(path: Path) -> bool:
    """By its name or its first bytes, whether or not we can read that format."""
    if path.name.endswith(".findings.json"):
        return False
    if _has_tensor_suffix(path):
        return True
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_NUMPY_MAGIC)) == _NUMPY_MAGIC
    return False


def _has_tensor_suffix(path: Path) -> bool:
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in _PACKED]
    return bool(suffixes) and suffixes[-1] in (*SUFFIXES, *_PICKLES, *_OTHER_FORMATS)


def _read_by_format(path: Path, runner: str) -> list[list[Stored]]:
    """A file's first bytes count for more than its suffix."""
    suffix = path.suffix.lower()
    if dump := dump_of(path):
        check_tensor_size(str(path), path.stat().st_size)
        return [[Stored(dump.name, dump.read(path), path)]]
    with path.open("rb") as file:
        head = file.read(8)
        file.seek(0)
        if not head:
            raise InputError(f"{path} is empty.", "Save it again.")
        if head.startswith(_NUMPY_MAGIC):
            return [[Stored("", _read_npy(file, path, path.stat().st_size), path)]]
        if head.startswith(b"PK\x03\x04"):
            return [_read_npz(path)]
        if suffix in _RAW_SUFFIXES:
            check_tensor_size(str(path), path.stat().st_size)
            return [[Stored("", np.fromfile(file, np.uint8), path, raw=True)]]
    if suffix == ".safetensors":
        return [_read_safetensors(path)]
    if suffix == ".pb":
        return [[_read_proto(path)]]
    if suffix == ".json":
        return _read_json(path, runner)
    raise _unreadable(path, head)


def _unreadable(path: Path, head: bytes) -> Exception:
    suffix = path.suffix.lower()
    if head[:1] == b"\x80" or suffix in _PICKLES:
        return _pickled(path, torch=suffix in (".pt", ".pth"))
    if suffix in (".npy", ".npz"):
        return ValueError("it does not start as a NumPy file does")
    return InputError(f"{path} is in no format that is read here.", f"Use {', '.join(SUFFIXES)}.")


_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    OverflowError,
    RecursionError,
    SyntaxError,
    RuntimeError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def _pickled(path: Path, *, torch: bool = False, numpy: bool = False) -> InputError:
    name = repr(str(path))
    if torch:
        line = f"numpy.save('input.npy', torch.load({name}).cpu().numpy())"
    elif numpy:
        line = f"numpy.savez('input.npz', **numpy.load({name}, allow_pickle=True).item())"
    else:
        line = f"numpy.save('input.npy', pickle.load(open({name}, 'rb')))"
    return InputError(
        f"{path} is pickled, and reading a pickle can run any code.",
        f"If you trust it, save it again in Python: {line}",
    )


def _read_npy(file: IO[bytes], path: Path, size: int) -> np.ndarray:
    """The header is checked first, so that a false one allocates nothing."""
    version = np.lib.format.read_magic(file)
    formats = np.lib.format
    header = formats.read_array_header_1_0 if version == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = header(file)
    if dtype.hasobject:
        raise _pickled(path, numpy=True)
    needed = math.prod(shape) * dtype.itemsize
    check_tensor_size(str(path), needed)
    if needed > size - file.tell():
        raise EOFError(f"its shape {shape} needs {needed:,} bytes")
    file.seek(0)
    array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(len(_NUMPY_MAGIC)) == _NUMPY_MAGIC:
        raise InputError(
            f"{path} holds several arrays, saved one after another.",
            "Save each in a file of its own, or one sample's arrays by name with numpy.savez.",
        )
    return array


def _read_npz(path: Path) -> list[Stored]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith(".pkl") for member in members):
            raise _pickled(path, torch=True)
        check_tensor_size(str(path), sum(member.file_size for member in members))
        tensors = []
        for member in members:
            if member.filename.startswith("__MACOSX/"):
                continue
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    array = _read_npy(file, path, member.file_size)
                tensors.append(Stored(member.filename.removesuffix(".npy"), array, path))
            elif _has_tensor_suffix(Path(member.filename)):
                raise InputError(
                    f"{path} holds {member.filename}, and only .npy files are read in an archive.",
                    "Unpack it, and give the folder.",
                )
    if not tensors:
        raise InputError(f"{path} holds no arrays.", _SAVE_AGAIN)
    return tensors


def _read_proto(path: Path) -> Stored:
    import onnx
    from google.protobuf.message import DecodeError

    if path.stat().st_size > MAX_MODEL_FILE_BYTES:
        raise InputError(f"{path} is over 2 GiB, the limit of any protobuf file.", _SAVE_AGAIN)
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ValueError("it is not an ONNX tensor") from error
    if not tensor.data_type or tensor.external_data or tensor.data_location:
        raise ValueError("it is not an ONNX tensor that holds its own data")
    check_tensor_size(str(path), math.prod(tensor.dims))
    return Stored(str(tensor.name), np.array(onnx.numpy_helper.to_array(tensor)), path)


def _read_safetensors(path: Path) -> list[Stored]:
    """Read here because the safetensors package gives no BF16 or FP8 without PyTorch."""
    check_tensor_size(str(path), path.stat().st_size)
    content = np.memmap(path, np.uint8, "r")
    (length,) = struct.unpack("<Q", content[:8].tobytes())
    if length > min(content.size - 8, MAX_JSON_BYTES):
        raise EOFError("its header is longer than the file")
    header, data = dict(json.loads(content[8 : 8 + length].tobytes())), content[8 + length :]
    header.pop("__metadata__", None)
    return [
        Stored(
            name,
            np.array(data[slice(*entry["data_offsets"])])
            .view(_SAFETENSORS_TYPES[entry["dtype"]])
            .reshape(entry["shape"]),
            path,
        )
        for name, entry in header.items()
    ]


def _read_json(path: Path, runner: str) -> list[list[Stored]]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for JSON.", _SAVE_AGAIN)
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))

    def pairs(items: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(items)) < len(items):
            raise InputError(f"{path} gives one name twice.", "Remove one of the two.")
        return dict(items)

    try:
        document = json.loads(text, object_pairs_hook=pairs)
    except json.JSONDecodeError as error:
        # trtexec writes non-finite values as C++ does.
        spelled = re.sub(r"(?<=[\[,\s])-?nan(?=[\],\s])", "NaN", text)
        spelled = re.sub(r"(?<=[\[,\s-])inf(?=[\],\s])", "Infinity", spelled)
        if spelled == text:
            raise InputError(
                f"{path} is not valid JSON: {error.msg} at line {error.lineno}.",
                "Correct it there.",
            ) from error
        document = json.loads(spelled, object_pairs_hook=pairs)

    if isinstance(document, dict) and document.get("polygraphy_class") == "RunResults":
        runs = sorted(document["lst"], key=lambda run: not str(run[0]).startswith(runner))
        document = [dict(result["outputs"]) for run in runs[:1] for result in run[1]]
    if document == []:
        return []
    records = isinstance(document, list) and all(isinstance(i, dict) for i in document)
    if records and all({"name", "dimensions", "values"} <= item.keys() for item in document):
        return [[_from_trtexec(item, path) for item in document]]
    if records or (isinstance(document, dict) and not _is_encoded(document)):
        return [
            [_from_json(name, value, path) for name, value in sample.items()]
            for sample in (document if records else [document])
        ]
    return [[_from_json("", document, path)]]


def _is_encoded(value: Any) -> bool:
    return isinstance(value, dict) and "polygraphy_class" in value


def _from_trtexec(item: dict[str, Any], path: Path) -> Stored:
    shape = [int(size) for size in re.findall(r"\d+", str(item["dimensions"]))]
    flat = _from_json(item["name"], item["values"], path)
    return Stored(flat.name, flat.array.reshape(shape), path, untyped=True)


def _from_json(name: str, value: Any, path: Path) -> Stored:
    if _is_encoded(value) and "values" in value:
        value = value["values"]
    if _is_encoded(value):
        if "array" not in value:
            raise _pickled(path, torch=True)
        content = base64.b64decode(value["array"])
        return Stored(name, _read_npy(io.BytesIO(content), path, len(content)), path)
    what = f"'{name}' in {path}" if name else str(path)
    try:
        array = np.array(value)
    except ValueError:
        raise InputError(f"The rows of {what} differ in length.", "Make them equal.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{what} holds something other than numbers.",
            "Write each tensor as nested lists of numbers, with no quotes and no null.",
        )
    return Stored(name, array, path, untyped=True)
