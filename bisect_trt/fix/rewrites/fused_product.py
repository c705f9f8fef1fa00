"""What ONNX Runtime's optimiser fuses into a product: an activation, a scale or a transposition."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import Tensor, operand, optional, plus

OP_TYPES = ("FusedConv", "FusedGemm", "FusedMatMul")
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)
_PARAMETERS = {  # Of each activation, in the order in which FusedConv lists them.
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def rewrite(site: Site) -> str:
    if site.node.op_type == "FusedMatMul":
        site.require_only("alpha", "transA", "transB", "transBatchA", "transBatchB")
        return (_turned(site, 0, "A") @ _turned(site, 1, "B") * site.attribute("alpha", 1)).name
    settings = {a.name: site.attribute(a.name) for a in site.node.attribute}
    plain = {name: value for name, value in settings.items() if not name.startswith("activation")}
    name = site.op(site.node.op_type.removeprefix("Fused"), *site.inputs[:3], **plain)
    y = plus(Tensor(site, operand(site, 0).element, name), optional(site, 3))

    activation = settings.get("activation", "")
    require(activation in _PARAMETERS)
    names = _PARAMETERS[activation]
    values = settings.get("activation_params") or [settings.get(f"activation_{n}") for n in names]
    require(len(values) == len(names) and None not in values)
    if activation == "Clip":
        return y.op("Clip", *values).name
    return site.op(activation, y.name, **dict(zip(names, values, strict=True)))


def _turned(site: Site, position: int, letter: str) -> Tensor:
    x = operand(site, position)
    order = list(range(x.rank))
    if site.attribute(f"transBatch{letter}", 0):
        require(x.rank > 2)
        order = [*order[1:-1], 0, order[-1]]
    if site.attribute(f"trans{letter}", 0):
        order[-2:] = order[:-3:-1]
    return x.transpose(*order)
