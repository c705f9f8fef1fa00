"""ONNX Runtime's product with weights of 2, 4 or 8 bits, scaled block by block.

The file keeps the packed weights. The nodes that unpack them read only constants.
"""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import BYTES, FLOAT, INT32, Tensor, operand, optional, plus

OP_TYPES = ("MatMulNBits",)
TITLE = "as a MatMul with unpacked weights"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> str:
    # Level 4 lets ONNX Runtime round the input to 8 bits as well. The others are float types.
    site.require_only("K", "N", "bits", "block_size", "accuracy_level", weight_prepacked=0)
    depth, width, size = (site.attribute(name) for name in ("K", "N", "block_size"))
    bits = site.attribute("bits", 4)
    require(depth and width and size and bits in (2, 4, 8) and not site.optional_input(4))
    x, given, blocks = operand(site, 0), optional(site, 3), -(-depth // size)
    levels = _unpacked(operand(site, 1), width, bits).reshape(width, blocks, size)
    if given is None:
        zero = levels.alike(1 << (bits - 1))
    elif given.element in BYTES:
        zero = _unpacked(given, width, bits).slice(1, 0, blocks).unsqueeze(2)
    else:
        zero = given.widened().reshape(width, blocks, 1)
    weights = (levels - zero) * operand(site, 2).widened().reshape(width, blocks, 1)
    weights = weights.cast(x.element).reshape(width, -1).slice(1, 0, depth)
    return plus(x @ weights.transpose(1, 0), optional(site, 5)).name


def _unpacked(packed: Tensor, rows: int, bits: int) -> Tensor:
    """The lowest bits of a byte come first."""
    places = [1 << shift for shift in range(0, 8, bits)]
    digits = packed.cast(INT32).reshape(rows, -1, 1) // places % (1 << bits)
    return digits.cast(FLOAT).reshape(rows, -1)
