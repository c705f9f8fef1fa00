import dataclasses
from pathlib import Path

import numpy as np
import pytest

import bisect_trt
from bisect_trt.core.experiment import Experiment
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.candidate import WorkerEngine
from bisect_trt.engines.engine import Build
from bisect_trt.engines.keys import engine_key
from bisect_trt.engines.process import Reply
from bisect_trt.errors import InconclusiveError, InputError
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, parse

MODEL = """g (double[2] x, int64[2] i) => (float[2] y) {
    a = Cast<to=1>(x)  b = Cast<to=1>(i)  y = Add(a, b) }"""


class NarrowEngine(TamperedEngine):
    """Like TensorRT 8, it takes 32 bits for each 64, and reads the bytes that it is given so."""

    types = {"x": "float32", "i": "int32", "y": "float32"}  # noqa: RUF012

    def build(self, build):
        return dataclasses.replace(super().build(build), types=self.types)

    def run(self, feeds, experiment):
        read = {
            name: value.view(self.types[name])[:2].astype(experiment.feeds[name].dtype)
            for name, value in feeds.items()
        }
        return super().run(read, experiment)


def test_inputs_are_fed_in_the_engines_types_and_the_caller_is_told():
    found = simulate(
        parse(MODEL), {"x": np.array([0.1, 2]), "i": np.array([3, -4])}, NarrowEngine()
    )
    assert found.verdict == "agree"
    assert found.checklist[1] == "Feed 'i' as contiguous int32 (not the model's int64), 2."


@pytest.mark.parametrize(("x", "i"), [([0, 1], [1, 2**40]), ([0, 1e300], [1, 2])])
def test_a_value_that_the_engines_type_cannot_hold_is_refused(x, i):
    with pytest.raises(InputError, match="cannot hold values such as"):
        simulate(parse(MODEL), {"x": np.array(x, float), "i": np.array(i)}, NarrowEngine())


@pytest.mark.parametrize(
    ("body", "shared"),
    [("c = Slice(i, zero, two)  y = Reshape(x, c)", False), ("y = Gather(x, i)", True)],
)
def test_other_values_need_another_engine_only_where_they_may_be_a_shape(body, shared):
    model = parse(f"g (float[4] x, int64[12] i) => (float[] y) {{ {body} }}")
    keys = {
        engine_key(Build(model, Path(), Experiment(frozenset(), (), {"i": np.full(12, n)})), "")
        for n in (1, 2)
    }
    assert (len(keys) == 1) is shared


def test_a_full_disk_is_not_taken_for_lack_of_memory(tmp_path):
    engine = WorkerEngine("onnxruntime", "python3", tmp_path, tmp_path / "log", Budget())
    with pytest.raises(InconclusiveError, match="point TMPDIR at a larger disk"):
        engine._failure(Reply("run", error="OSError: [Errno 28] No space left on device"))


def test_an_engine_file_is_refused_for_a_candidate_that_loads_none(tmp_path):
    class Own:
        def build(self, model):
            return lambda feeds: [-feeds["x"]]

    (tmp_path / "notes.txt").write_text("no engine")
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(InputError, match="needs TensorRT itself"):
        bisect_trt.run(model, candidate=Own(), engine=tmp_path / "notes.txt")
