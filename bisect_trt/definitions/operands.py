"""A plugin's inputs, whose ranks its documentation gives where ONNX cannot infer them."""

from __future__ import annotations

import dataclasses

from bisect_trt.graph.site import NotApplicableError, Site
from bisect_trt.graph.tensor import Tensor, operand


def given(site: Site, position: int) -> Tensor:
    found = operand(site, position)
    try:
        site.rank(found.like)
    except NotApplicableError:
        return dataclasses.replace(found, like="")  # Its sizes are then read when it runs.
    return found
