"""A backward pass is a forward one over the reversed sequence. A two-way layer is one of each."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import (
    INT64,
    Tensor,
    concat,
    count_to,
    operand,
    optional,
    vector,
)

OP_TYPES = ("GRU", "LSTM", "RNN")
TITLE = "with forward passes only"
_LENGTHS = 4  # The one input after X that is not given for each direction.


def rewrite(site: Site) -> list[str]:
    ways = {"reverse": [True], "bidirectional": [False, True]}.get(site.attribute("direction"), [])
    require(ways and not site.attribute("layout", 0))
    settings = {
        a.name: site.attribute(a.name) for a in site.node.attribute if a.name != "direction"
    }
    # Only some activations take these, so the lists cannot be cut in the middle.
    require(len(ways) == 1 or not {"activation_alpha", "activation_beta"} & set(settings))
    x, activations = operand(site, 0), settings.pop("activations", [])
    each = len(activations) // len(ways)

    passes = []
    for way, backward in enumerate(ways):
        if activations:
            settings["activations"] = activations[way * each : (way + 1) * each]
        inputs = [(_reversed(site, x) if backward else x).name]
        for position, name in enumerate(site.inputs[1:], 1):
            shared = position == _LENGTHS or not name or len(ways) == 1
            inputs.append(name if shared else _own(operand(site, position), way))
        names = site.op_with(len(site.node.output), site.node.op_type, *inputs, **settings)
        results = [Tensor(site, x.element, name) for name in names]
        if backward:
            results[0] = _reversed(site, results[0].squeeze(1)).unsqueeze(1)
        passes.append(results)
    joined = zip(*passes, strict=True)
    return [concat(parts, 0 if position else 1).name for position, parts in enumerate(joined)]


def _own(both: Tensor, way: int) -> str:
    return both.slice(0, way, way + 1).name


def _reversed(site: Site, x: Tensor) -> Tensor:
    """[steps, batch, features], with each sequence's padding left at the end."""
    lengths = optional(site, _LENGTHS)
    if lengths is None:
        return x.reversed(0)
    steps, last = count_to(site, x.size(0)).unsqueeze(1), lengths.cast(INT64) - 1
    places = steps.where(steps > last, last - steps).unsqueeze(2)
    return x.op("GatherElements", places.op("Expand", vector(site, [1, 1, x.size(2)])), axis=0)
