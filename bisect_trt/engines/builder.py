"""One engine, and what it holds: builds only if neither it nor the journal has the build."""

from __future__ import annotations

import dataclasses
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bisect_trt.core.experiment import Experiment, Outcome, Status
from bisect_trt.engines.engine import Build, Engine
from bisect_trt.engines.feeds import in_engine_types
from bisect_trt.engines.journal import Journal
from bisect_trt.engines.worker.tally import Tally
from bisect_trt.errors import InputError
from bisect_trt.graph.weights import total_bytes


@dataclass(frozen=True, eq=False)
class Job:
    build: Build
    engine_key: str
    key: str  # Equal to `engine_key` if the engine is not to be run.


@dataclass(frozen=True, eq=False)
class Answer:
    outcome: Outcome
    built: bool
    ran: bool
    seconds: float


class Builder:
    """Private to the oracle, like the rest of this file."""

    def __init__(
        self,
        engine: Engine,
        journal: Journal | None = None,
        scratch: Path | None = None,
        gives_way_to: Builder | None = None,
    ) -> None:
        self._gives_way_to = gives_way_to
        self._running = threading.Lock()
        self.engine = engine
        self.holds = ""  # The key of the engine that is loaded.
        self._journal = journal if scratch else None
        self._scratch = scratch or Path()
        self._loaded: Outcome | None = None
        # One thread for good: Linux ends a worker with the thread that started it.
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[Answer] | None = None
        self._latest_engine = ""
        self.began = 0.0

    @property
    def idle(self) -> bool:
        return self._latest is None or self._latest.done()

    @property
    def will_hold(self) -> str:
        """Once it is idle."""
        return self.holds if self.idle else self._latest_engine

    def begin(self, job: Job) -> Future[Answer]:
        """Answers in the background, after any job that it has begun."""
        self._latest_engine = job.engine_key
        self._latest, self.began = self._thread.submit(self.answer, job), time.monotonic()
        return self._latest

    def close(self) -> None:
        self.engine.close()
        self._thread.shutdown()

    def answer(self, job: Job, before_build: Callable[[], None] = lambda: None) -> Answer:
        start, experiment = time.monotonic(), job.build.experiment
        built = False
        if self.holds != job.engine_key or self._loaded is None:
            self._loaded = self._from_plan(job)
            if self._loaded is None:
                before_build()
                self._loaded, built = self._build(job), True
            self.holds = job.engine_key

        outcome = self._loaded
        ran = not (outcome.failed or experiment.build_only or self.engine.info.cannot_run)
        if ran:
            if (other := self._gives_way_to) and not other.idle:
                with other._running:  # It may be compiling the very kernels that this one needs.
                    pass
            with self._running:
                result = self._run(experiment, outcome.types)
            of_build = {
                name: getattr(outcome, name) for name in ("layers", "types", "timing_cache")
            }
            outcome = dataclasses.replace(result, **of_build)
        if outcome.failed:
            self.holds, self._loaded = "", None
        return Answer(outcome, built, ran, time.monotonic() - start)

    def _run(self, experiment: Experiment, types: Mapping[str, str]) -> Outcome:
        try:
            feeds = in_engine_types(experiment.feeds, types)
        except InputError as error:
            return Outcome(Status.HARNESS_ERROR, stage="run", message=error.problem)
        first = self.engine.run(feeds, experiment)
        if first.failed or first.runs > 1 or not (experiment.runs > 1 or experiment.seconds):
            return first
        tally = Tally(experiment.runs, experiment.seconds, first.tensors)  # It has no worker.
        while tally.left:
            again = self.engine.run(feeds, experiment)
            if again.failed:
                return again
            tally.add(again.tensors)
        others, counts = tuple(tally.results[1:]), tuple(tally.counts)
        return dataclasses.replace(first, runs=tally.runs, others=others, counts=counts)

    def _plan_file(self, job: Job) -> Path | None:
        experiment, info = job.build.experiment, self.engine.info
        never_run = experiment.build_only or info.cannot_run
        anew = experiment.build_repeat or experiment.keeps_cache
        if never_run or anew or experiment.engine_file or not info.saves_plans:
            return None
        weights = total_bytes(job.build.model.graph)  # A plan holds them all.
        if self._journal is None or not self._journal.store.takes(weights):
            return None
        return self._scratch / f"{uuid.uuid4().hex}.plan"

    def _from_plan(self, job: Job) -> Outcome | None:
        if self._journal is None or (plan := self._plan_file(job)) is None:
            return None
        try:
            if not self._journal.fetch_plan(job.engine_key, plan):
                return None
            outcome = self.engine.build(dataclasses.replace(job.build, load_plan=plan))
            return None if outcome.failed else outcome
        finally:
            plan.unlink(missing_ok=True)

    def _build(self, job: Job) -> Outcome:
        if self._journal is None:
            return self.engine.build(job.build)
        plan = self._plan_file(job)
        timing = None
        if not self.engine.info.repeatable_builds:
            timing = self._journal.timing_cache(job.build.experiment.config.timing_cache)
        outcome = self.engine.build(
            dataclasses.replace(job.build, save_plan=plan, timing_cache=timing)
        )
        if plan is not None and plan.exists():
            self._journal.keep_plan(job.engine_key, plan)
        return outcome
