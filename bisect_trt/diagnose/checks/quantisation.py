"""Quantisation costs no more than the user's limit. With no limit, the cost is only told."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.classify.quantisation import quantisation_loss, with_engine
from bisect_trt.diagnose.explain import quantisation as words
from bisect_trt.errors import InconclusiveError
from bisect_trt.quantisation import blame
from bisect_trt.quantisation.study import Study


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    model, problem = subject.model, subject.model.problem
    if subject.study is None or (problem.accuracy is None and not problem.graph.quantizers):
        return
    model.listener.step("quantisation")
    try:
        yield from _measured(subject, subject.study())
    except InconclusiveError as stop:
        if problem.accuracy is not None:
            raise
        model.listener.note(words.not_measured(stop.problem))


def _measured(subject: Subject, study: Study) -> Iterator[CheckResult]:
    model, asked = subject.model, subject.model.problem.accuracy
    if asked is None and not study.counted:
        return
    random = any(sample.random for sample in model.problem.samples)
    cost = blame.measure(study)
    if asked and asked.simulated:
        cost = replace(cost, simulated=True, unscaled=asked.unscaled)
    elif any(subject.that_ran()):
        with contextlib.suppress(InconclusiveError):  # The builds are spent, and none is needed.
            cost = with_engine(cost, model, study)
    if asked and not cost.acceptable:
        cost = blame.blame(study, cost) if asked.limit else blame.worst(study, cost)
    cost = words.in_words(cost, random=random)

    if asked and asked.limit and not cost.acceptable:
        if cost.ranking:
            fault = quantisation_loss(model, cost)
            yield CheckResult("failed", None, cost.summary, fault=fault, cost=cost)
        else:
            yield CheckResult("not done", None, *words.not_the_quantisers(cost), cost=cost)
    elif cost.limit is not None and (cost.total_error or 0) > cost.limit:
        yield CheckResult("failed", None, *words.engine_over_limit(cost), cost=cost)
    elif cost.simulated:
        yield CheckResult("not done", None, *words.ONLY_SIMULATED, cost=cost)
    else:
        yield CheckResult("passed", cost=cost)
