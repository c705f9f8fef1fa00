"""Reads the flags about quantisation, and sets up the study of what it costs."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.core.options import Request
from bisect_trt.diagnose.problem import Problem
from bisect_trt.errors import InconclusiveError, InputError
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Judge
from bisect_trt.quantisation.accuracy import Accuracy
from bisect_trt.quantisation.calibration import read_cache, with_pairs
from bisect_trt.quantisation.loss import Limit
from bisect_trt.quantisation.quantisers import find_quantisers
from bisect_trt.quantisation.study import Study, check_same_interface
from bisect_trt.session.start import Session


def read_accuracy(
    request: Request,
    graph: Graph,
    original: Graph | None,
    samples: Sequence[Sample],
    judge: Judge | None,
) -> Accuracy | None:
    """None if no flag asks. A judge alone asks nothing, since it is about the engine too."""
    if original is None and request.max_error is None and request.calib is None:
        return None
    if any(sample.random for sample in samples):
        raise InputError(
            "Random data says nothing of scales that were calibrated on real data.",
            "Give --input a folder of real samples.",
        )
    limit = Limit(judge=judge) if request.max_error is None else Limit(request.max_error)
    if request.calib is not None:
        paired, unscaled = with_pairs(graph, read_cache(request.calib))
        if original is not None:
            raise InputError(
                "With --calib, the model itself is the float model.", "Leave out --float-model."
            )
        return Accuracy(paired, graph, limit, simulated=True, unscaled=unscaled)
    quantisers = find_quantisers(graph)
    if not quantisers:
        raise InputError(
            "The model has no Q/DQ pair with a constant scale outside bodies, and no 16-bit type.",
            "To convert it, add --fp16 or --bf16. Or give a model that is converted, or quantised "
            "statically in the QDQ format. For implicit INT8, give --calib. Dynamic quantisation "
            "is not covered: for that, leave out --float-model and --max-error.",
        )
    if original is not None:
        check_same_interface(graph, original)
        if len(find_quantisers(original)) >= len(quantisers):
            raise InputError(
                "The float model is quantised too.",
                "Give --float-model the file that was quantised.",
            )
    elif all(each.is_weight for each in quantisers):
        raise InputError(
            "Only weights are quantised, and their loss cannot be counted from this model alone.",
            "Give the model before quantisation with --float-model.",
        )
    return Accuracy(graph, original, limit)


def study_of(problem: Problem, session: Session) -> Study:
    asked = problem.accuracy or Accuracy(problem.graph)
    if asked.graph not in session.studies:
        assert session.whole_reference is not None
        if asked.graph.random:
            raise InconclusiveError(
                "The model's random operators would pass for the loss of quantisation.",
                "Export it without them.",
            )
        feeds = [sample.feeds for sample in problem.samples]
        session.studies[asked.graph] = Study(
            asked.graph,
            asked.original,
            feeds,
            asked.limit,
            session.whole_reference,
            session.scratch,
        )
    return session.studies[asked.graph]
