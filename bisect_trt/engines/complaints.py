"""An engine's error, with its reason first. Two errors are told apart by their first lines."""

from __future__ import annotations

import dataclasses
import re

from bisect_trt.experiment import Outcome

# TensorRT's parser puts this above any reason that a layer gives.
_HEADING = re.compile(r"\AInvalid Node - .*\n(?=\s*\S)")
_REFUSES_GPU = re.compile("compute capability|unsupported (sm|gpu)|not supported", re.IGNORECASE)


def refuses_gpu(outcome: Outcome) -> bool:
    return bool(_REFUSES_GPU.search(outcome.message))


def reason_first(outcome: Outcome) -> Outcome:
    return dataclasses.replace(
        outcome,
        message=_HEADING.sub("", outcome.message),
        named_nodes={name: _HEADING.sub("", said) for name, said in outcome.named_nodes.items()},
    )
