"""Computes both branches and picks one, where both are cheap, safe, and give the same shape."""

from __future__ import annotations

import onnx

from bisect_trt.fix.site import Site, require
from bisect_trt.graph.index import reads_of

OP_TYPES = ("If",)
TITLE = "as both branches and a Where"

# None of these can fail on the input that the other branch was meant for.
_SAFE = frozenset(
    """Abs Add Cast Clip Constant Erf Exp Identity Max Min Mul Neg Relu Sigmoid Sub Tanh""".split()
)


def rewrite(site: Site) -> str:
    # Inference names a size after one that the branches read only if both agree on it.
    known = {size for name in reads_of(site.node) for size in site.dimensions(name)} - {"?"}
    require(all(isinstance(d, int) or d in known for d in site.dimensions(site.node.output[0])))
    results = [_inline(site, site.attribute(key)) for key in ("then_branch", "else_branch")]
    return site.op("Where", site.op("Reshape", site.inputs[0], site.integers([])), *results)


def _inline(site: Site, body: onnx.GraphProto) -> str:
    names = {tensor.name: site.op("Constant", value=tensor) for tensor in body.initializer}
    for node in body.node:
        require(node.op_type in _SAFE and not node.domain)
        names[node.output[0]] = site.op(node.op_type, *(names.get(n, n) for n in node.input))
        site.nodes[-1].attribute.extend(node.attribute)
    return names.get(body.output[0].name, body.output[0].name)
