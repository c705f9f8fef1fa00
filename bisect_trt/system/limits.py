"""Sizes past which input is refused at once. Each is well above what real models need."""

from bisect_trt.errors import InputError

MAX_MODEL_FILE_BYTES = 2**31 - 1  # Protobuf's own limit. External data does not count.
MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_TENSOR_BYTES = 64 * 2**30
MAX_JSON_BYTES = 2**30


def check_tensor_size(what: str, size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise InputError(
            f"{what} would take {size // 2**30:,} GiB, over the limit of 64 GiB for one tensor.",
            "Check its shape.",
        )
