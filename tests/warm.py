"""Diagnoses many models on one pair of workers, so that each does not pay for their start."""

import contextlib
import dataclasses
from pathlib import Path

from bisect_trt.core.options import Request
from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.record import Record
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.oracle import Engines
from bisect_trt.session.load import read_problem
from bisect_trt.session.start import start_sessions
from bisect_trt.system.scratch import scratch_folder


@contextlib.contextmanager
def warm_workers(candidate=None, build_timeout=60):
    """Yields a function from a request to findings, which `afterwards` may add to."""
    asked = Request(Path(), candidate=candidate, workers=1, no_journal=True)
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        budget = Budget(build_timeout=build_timeout)
        (session,) = start_sessions(asked, Record(budget), scratch, stack)

        def run(request, afterwards=None):
            record = Record(Budget(build_timeout=build_timeout, time_limit=request.time_limit))
            engines = Engines(session.engines.engine, record.budget)
            problem = read_problem(request, scratch, [])
            fresh = dataclasses.replace(session, engines=engines)
            model = diagnose(problem, fresh.context(problem.graph, record), record)
            if afterwards:
                afterwards(model, fresh, record)
            return record.findings()

        yield run
