"""Classic TensorRT takes at most two inputs to an Einsum."""

from __future__ import annotations

from bisect_trt.fix.rewrites._equation import plain_terms
from bisect_trt.graph.site import Site, require

OP_TYPES = ("Einsum",)
TITLE = "as Einsums of two inputs"


def rewrite(site: Site) -> str:
    terms, result = plain_terms(site)
    require(len(terms) > 2)
    tensor, held = site.inputs[0], terms[0]
    for position in range(1, len(terms)):
        later = "".join(terms[position + 1 :]) + result
        kept = "".join(c for c in dict.fromkeys(held + terms[position]) if c in later)
        made = result if position == len(terms) - 1 else kept
        equation = f"{held},{terms[position]}->{made}"
        tensor, held = site.op("Einsum", tensor, site.inputs[position], equation=equation), made
    return tensor
