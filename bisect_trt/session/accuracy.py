"""Reads the flags about quantisation, and adds what it costs to a diagnosis."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from bisect_trt.diagnose.classify.quantisation import quantisation_loss, with_engine
from bisect_trt.diagnose.explain import quantisation as words
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError, InputError
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Judge
from bisect_trt.options import Request
from bisect_trt.quantisation import blame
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
            "The model has no Q/DQ pair with a constant scale, outside bodies.",
            "Give a model that is quantised statically in the QDQ format, and the float one as "
            "--float-model. For implicit INT8, give --calib. Dynamic quantisation is not covered: "
            "for that, leave out --float-model and --max-error.",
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


def assess(model: WholeModel, session: Session, record: Record) -> None:
    """Follows the diagnosis of the engine, whatever that found. Unasked, it changes no verdict."""
    problem = model.problem
    if problem.accuracy is None and not problem.graph.quantizers:
        return
    record.step("quantisation")
    try:
        _assess(model, study_of(problem, session), record)
    except InconclusiveError as stop:
        if problem.accuracy is None:
            record.note(words.not_measured(stop.problem))
        else:
            _keep_open_question(record)
            record.cut_short(stop.problem, stop.next_step)


def _assess(model: WholeModel, study: Study, record: Record) -> None:
    asked, before = model.problem.accuracy, record.findings()
    if asked is None and not study.counted:
        return
    random = any(sample.random for sample in model.problem.samples)
    cost = blame.measure(study)
    if asked and asked.simulated:
        cost = dataclasses.replace(cost, simulated=True, unscaled=asked.unscaled)
        if before.verdict == "agree":
            record.close("inconclusive", *words.ONLY_SIMULATED)
            record.set(checklist=())
    elif before.outputs:
        with contextlib.suppress(InconclusiveError):  # The builds are spent, and none is needed.
            cost = with_engine(cost, model, study)
    record.set(quantisation=words.in_words(cost, random))
    if asked is None or cost.acceptable:
        return

    cost = blame.blame(study, cost) if asked.limit else blame.worst(study, cost)
    record.set(quantisation=(cost := words.in_words(cost, random)))
    if not asked.limit:
        return
    if not cost.ranking:
        raise InconclusiveError(*words.not_the_quantisers(cost))
    if before.verdict == "inconclusive":
        _keep_open_question(record)
    record.keep(quantisation_loss(model, cost))
    record.conclude()
    record.set(checklist=(), complete=before.complete)


def _keep_open_question(record: Record) -> None:
    """What the engine's diagnosis could not say outlives its place as the summary."""
    if (found := record.findings()).verdict == "inconclusive":
        record.warn(f"{found.summary} {found.next_step}".strip())
    record.set(checklist=())
