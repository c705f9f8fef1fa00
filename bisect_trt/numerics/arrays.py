"""NumPy arrays from what callers hold, without importing their framework."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np


def as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu()
        beyond_numpy = getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None)
        return value.float().numpy().astype(beyond_numpy) if beyond_numpy else value.numpy()
    return np.asarray(value)
