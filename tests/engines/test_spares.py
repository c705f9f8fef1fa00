"""Spare workers save time, and change nothing else."""

import concurrent.futures
import dataclasses
import threading

from bisect_trt.core.experiment import EngineInfo, Experiment, Outcome, Status
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.builder import Job
from bisect_trt.engines.engine import Build
from bisect_trt.engines.oracle import Engines
from tests.support import ON_ORT, patched_python


def test_spare_workers_give_the_same_finding_in_the_same_builds(run_fixture, tmp_path):
    log = tmp_path / "builders"
    python = patched_python(tmp_path / "py", f"open({str(log)!r}, 'a').write(f'{{os.getpid()}} ')")
    alone = run_fixture("sign_flip", *ON_ORT, "--no-journal", "--workers", 1)
    helped = run_fixture("sign_flip", *ON_ORT, "--no-journal", "--workers", 3, "--python", python)
    assert len(set(log.read_text().split())) > 1
    assert helped.json["findings"] == alone.json["findings"]
    assert helped.json["cost"]["builds"] == alone.json["cost"]["builds"]


class Gated:
    """Its run lasts until it is closed or let go."""

    info = EngineInfo("gated")

    def __init__(self, waits):
        self.running, self.go = threading.Event(), threading.Event()
        if not waits:
            self.go.set()

    def build(self, build):
        return Outcome(Status.BUILT)

    def run(self, feeds, experiment):
        self.running.set()
        assert self.go.wait(60)
        return Outcome(Status.RAN)

    def close(self):
        self.go.set()


def job(key):
    return Job(Build(None, None, Experiment(frozenset(), (), {})), key, f"run {key}")


def test_hints_wait_for_a_spare_which_waits_for_the_first_run_and_closing_ends_both():
    main, spare, budget = Gated(waits=True), Gated(waits=False), Budget()
    engines = Engines(main, budget, spares=[spare])
    assert engines.begin(job("file")) and main.running.wait(60)
    engines.prefetch([job("one"), job("two")])
    assert not spare.running.wait(0.2) and budget.unused_builds == 1
    (closing := threading.Thread(target=engines.close, daemon=True)).start()
    closing.join(30)
    assert not closing.is_alive()


def test_other_runs_of_an_engine_that_a_spare_is_building_wait_for_that_build():
    class Counting(Gated):
        builds = 0

        def build(self, build):
            self.builds += 1
            self.running.set()
            assert self.go.wait(60)
            return super().build(build)

    main, spare, budget, told = Counting(waits=False), Counting(waits=True), Budget(), []
    engines = Engines(main, budget, spares=[spare], on_build=lambda *built: told.append(built))
    engines.prefetch([job("marked")])
    assert spare.running.wait(60)
    threading.Timer(0.1, spare.go.set).start()
    assert engines.answer(dataclasses.replace(job("marked"), key="a burst")).status is Status.RAN
    assert (main.builds, spare.builds) == (0, 1)
    assert (budget.builds, budget.unused_builds, len(told)) == (1, 0, 1)
    engines.close()


def test_no_hint_is_worked_out_once_the_first_build_has_failed():
    class Refusing(Gated):
        def build(self, build):
            return Outcome(Status.PARSE_ERROR)

    engines = Engines(Refusing(waits=False), Budget(), spares=[Gated(waits=False)])
    assert engines.begin(job("file"))
    concurrent.futures.wait(engines._begun.values())
    engines.prefetch(hints := iter([job("one")]))
    assert len(list(hints)) == 1
    assert engines.answer(job("file")).status is Status.PARSE_ERROR
    engines.prefetch(hints := iter([job("one")]))
    assert not list(hints)
    engines.close()
