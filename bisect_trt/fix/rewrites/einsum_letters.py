"""TensorRT's parser takes only lower-case letters in an equation."""

from __future__ import annotations

from bisect_trt.fix.rewrites._equation import plain_terms
from bisect_trt.graph.site import Site, require

OP_TYPES = ("Einsum",)
TITLE = "in plain lower-case letters"


def rewrite(site: Site) -> str:
    terms, result = plain_terms(site)
    equation = f"{','.join(terms)}->{result}"
    require(equation != "".join(site.attribute("equation").split()))
    return site.op("Einsum", *site.inputs, equation=equation)
