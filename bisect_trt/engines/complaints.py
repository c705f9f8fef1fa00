"""An engine's error, with its reason first. Two errors are told apart by their first lines."""

from __future__ import annotations

import dataclasses
import re

from bisect_trt.experiment import Outcome

# TensorRT's parser puts this above any reason that a layer gives.
_HEADING = re.compile(r"\AInvalid Node - .*\n(?=\s*\S)")
# Its compiler's shape checks share one first line, and give the reason several lines down.
_BURIED = re.compile(r"\A(.*\]) *(\n(?s:.*?))\nError is:\n(.+)")


def reason_first(outcome: Outcome) -> Outcome:
    return dataclasses.replace(
        outcome,
        message=_reordered(outcome.message),
        named_nodes={name: _reordered(said) for name, said in outcome.named_nodes.items()},
    )


def _reordered(message: str) -> str:
    return _BURIED.sub(r"\1 \3\2", _HEADING.sub("", message))
