"""Reads the flags about FP16 and BF16."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.conversion.request import ConversionRequest
from bisect_trt.core.options import Request
from bisect_trt.errors import InputError
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Judge
from bisect_trt.quantisation.loss import Limit
from bisect_trt.quantisation.study import check_same_interface
from bisect_trt.thresholds import RANGE_MARGIN


def read_conversion(
    request: Request,
    graph: Graph,
    original: Graph | None,
    samples: Sequence[Sample],
    judge: Judge | None,
) -> ConversionRequest:
    """In a quantised model, --float-model and --max-error are about quantisation."""
    converting, converted = request.fp16 or request.bf16, in_16_bits(graph)
    if request.margin is not None and not (converting or converted):
        raise InputError(
            "--margin is about FP16's range, and nothing in the model has 16 bits.",
            "Add --fp16, or leave out --margin.",
        )
    margin = request.margin or RANGE_MARGIN
    asked = original is not None or request.max_error is not None
    if not asked or not (converting or converted) or graph.quantizers or request.calib:
        return ConversionRequest(margin)

    if any(sample.random for sample in samples):
        raise InputError(
            "Random data says nothing of what 16 bits cost on real data.",
            "Give --input a folder of real samples.",
        )
    if graph.random:
        raise InputError(
            "The model's random operators would pass for the error of its conversion.",
            "Export it without them, or leave out --float-model and --max-error.",
        )
    if original is not None:
        check_same_interface(graph, original)
        if in_16_bits(original) >= max(converted, 1):
            raise InputError(
                "The float model has 16-bit types too.",
                "Give --float-model the FP32 file that was converted.",
            )
    elif not converting:
        raise InputError(
            "The model has 16-bit types already, so their cost cannot be counted from it alone.",
            "Give the FP32 original with --float-model.",
        )
    limit = Limit(judge=judge) if request.max_error is None else Limit(request.max_error)
    return ConversionRequest(margin, original, limit)


def in_16_bits(graph: Graph) -> int:
    """How many of the nodes' results are."""
    return sum(graph.element_type(name) in LOW_FLOATS for name in graph.producer)
