"""Steps that several general remedies take."""

from __future__ import annotations

import numpy as np
from onnx import numpy_helper

from bisect_trt.graph.site import Site
from bisect_trt.graph.types import numpy_type


def constant(site: Site, value: np.ndarray) -> str:
    return site.op("Constant", value=numpy_helper.from_array(np.asarray(value)))


def cast(site: Site, tensor: str, element: int) -> str:
    """A weight is converted here, since TensorRT takes no Cast of an 8-bit one."""
    if site.element_type(tensor) == element:
        return tensor
    if (value := site.constant(tensor)) is not None:
        return constant(site, value.astype(numpy_type(element)))
    return site.op("Cast", tensor, to=element)
