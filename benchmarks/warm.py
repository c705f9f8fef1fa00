"""Diagnoses many models on one pair of workers, so that each does not pay for their start."""

import contextlib
import dataclasses

from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.steps import diagnose
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.oracle import Engines
from bisect_trt.request import Request
from bisect_trt.session.load import read_problem
from bisect_trt.session.start import equip


@contextlib.contextmanager
def warm_workers(candidate=None):
    """Yields a function from a request to findings, which `afterwards` may add to."""
    with equip(
        Request(None, candidate=candidate, workers=1, no_journal=True), Budget(build_timeout=60)
    ) as equipment:
        session = equipment.session()

        def run(request, afterwards=None):
            budget = Budget(build_timeout=60, time_limit=request.time_limit)
            fresh = dataclasses.replace(session, engines=Engines(session.engines.engine, budget))
            problem, record = read_problem(request, equipment.scratch, []), Record(budget)
            diagnose(problem, fresh, record)
            if afterwards:
                afterwards(problem, fresh, record)
            return record.findings()

        yield run
