"""The comparison that Polygraphy is given. Its default tolerance fails every healthy model."""

import numpy as np

# Above the rounding of these models (0.001 to 0.003), and below the faintest of the faults (0.027).
TOLERANCE = 0.01


def compare_outputs(actual, expected):
    return {name: _close(actual[name], expected[name]) for name in expected}


def _close(actual, expected):
    actual, expected = (np.asarray(value, np.float64) for value in (actual, expected))
    finite = np.isfinite(expected)
    error = np.linalg.norm(actual[finite] - expected[finite])
    return bool(error <= TOLERANCE * np.linalg.norm(expected[finite]))
