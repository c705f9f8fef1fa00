"""For a test suite that guards a model."""

from __future__ import annotations

from typing import Any

from bisect_trt.api.run import Model, Result, run

__all__ = ["assert_agrees"]


def assert_agrees(model: Model, inputs: Any = None, **arguments: Any) -> Result:
    """Takes what `bisect_trt.run` takes. Any verdict but `agree` fails, with the report.

    With `build_only=True` no values are compared, and a model that builds passes.
    """
    __tracebackhide__ = True
    result = run(model, inputs, **arguments)
    if result.exit_status != 0:
        raise AssertionError(str(result))
    return result
