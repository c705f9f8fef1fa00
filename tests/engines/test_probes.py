from pathlib import Path

import numpy as np
import pytest

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.engines.oracle import Engines
from bisect_trt.engines.worker.tally import Tally
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Rounding
from tests.simulation.rounding import RoundingEngine
from tests.support import parse, session_of


class Exact:
    def build(self, model):
        session = session_of(model)
        return lambda feeds: session.run(None, feeds)


class AllInHalf(Exact):
    def build(self, model):
        run = super().build(model)
        return lambda feeds: [value.astype(np.float16) for value in run(feeds)]


class Truncating(Exact):
    def build(self, model):
        run = super().build(model)
        cut = lambda value: (value.view(np.uint32) >> 13 << 13).view(np.float32)  # noqa: E731
        return lambda feeds: run({**feeds, "image": cut(feeds["image"])})


class Refusing:
    def build(self, model):
        raise NotImplementedError


class Stated(Exact):
    float32_bits = 10


@pytest.mark.parametrize(
    ("candidate", "rounding"),
    [
        (Exact(), Rounding(14, 14)),
        (RoundingEngine(), Rounding(10, 14)),
        (Truncating(), Rounding(10, 14, ("Conv",))),
        (AllInHalf(), Rounding(10, 10)),
        (Refusing(), Rounding()),
        (Stated(), Rounding()),
    ],
    ids=lambda each: type(each).__name__,
)
def test_probes_show_what_an_engine_rounds_and_spend_no_budget(candidate, rounding):
    engines = Engines(CustomEngine(candidate), budget := Budget(max_builds=0))
    graph = Graph(parse("g (float[2, 2] x) => (y) { y = MatMul(x, x) }"), Path())
    assert engines.rounding(graph, BuildConfig()) == rounding and budget.builds == 0


def test_the_one_result_that_recurs_is_kept_and_counted_however_late_it_first_comes():
    tally = Tally(200, 0, {"y": np.full(8, 2.0)})
    while tally.left:
        tally.add({"y": np.full(8, 1.0 if tally.runs % 20 == 0 else 2.0 + tally.runs)})
    counts = {each["y"][0]: count for each, count in zip(tally.results, tally.counts, strict=True)}
    assert counts[1.0] == 9 and tally.results[-1]["y"][0] == 201


def test_among_many_slightly_different_runs_the_farthest_is_kept():
    rng = np.random.default_rng(0)
    tally = Tally(200, 0, {"y": np.ones(8)})
    while tally.left:
        tally.add({"y": np.ones(8) + (0.5 if tally.runs == 90 else 1e-6 * rng.random())})
    assert (tally.runs, len(tally.results), tally.results[-1]["y"][0]) == (200, 8, 1.5)
