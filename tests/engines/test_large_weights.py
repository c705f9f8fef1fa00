"""Large weights are not copied, saved or read more than they must be."""

import dataclasses
import functools
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from bisect_trt.core.experiment import Experiment
from bisect_trt.engines import keys
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.engines.journal import Journal
from bisect_trt.engines.oracle import Engines
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.remote import RemoteReference
from bisect_trt.engines.store import Store
from bisect_trt.engines.worker.stopwatch import seconds_a_run
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.repair import repair
from bisect_trt.graph import precision, weights
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Question
from bisect_trt.trial import expected
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, parse

PRODUCT = Experiment(frozenset({0}), ("y",), {"x": np.full((1, 64), 2048, np.float16)})


def product():
    model = parse("g (float16[1,64] x) => (float16[1,64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f2"), "w"))
    return Graph(model, Path())


def test_any_changed_byte_changes_the_digest_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_BLOCK_BYTES", 2)
    contents = [b"", b"abcde", b"cdabe", b"abcdf", b"abXde", b"abcd", b"abcde"]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    digests = [keys.large_file_digest(tmp_path / str(n)) for n in range(len(contents))]
    assert len(set(digests)) == len(set(contents)) and digests[1] == digests[-1]


@pytest.mark.parametrize(("room", "saved"), [(1 << 20, True), (1 << 13, False)])
def test_a_plan_is_saved_only_if_the_journal_can_keep_it(tmp_path, room, saved):
    engine, journal = TamperedEngine(), Journal(Store(tmp_path, room), str)
    engine.info = dataclasses.replace(engine.info, saves_plans=True)
    Engines(engine, Budget(), journal, tmp_path).oracle(product())(PRODUCT)
    assert bool(engine.builds[0].save_plan) == saved


def test_a_large_weight_is_widened_by_a_cast_and_not_copied(monkeypatch):
    monkeypatch.setattr(precision, "_NEVER_COPIED_WIDER_FROM", 64 * 64)
    oracle = Engines(engine := TamperedEngine(), Budget()).oracle(product())
    outcome = oracle(dataclasses.replace(PRODUCT, widened=frozenset({0})))
    built = engine.builds[0].model.graph
    assert [weight.data_type for weight in built.initializer] == [onnx.TensorProto.FLOAT16]
    assert [node.op_type for node in built.node] == ["Cast", "Cast", "MatMul", "Cast"]
    assert np.array_equal(outcome.tensors["y"], PRODUCT.feeds["x"])


def test_a_model_that_is_saved_in_pieces_reads_as_the_whole_one(tmp_path):
    model = parse("g (float[64] x) => (float[64] y) { c = Constant<value_int = 1>()  y = Abs(x) }")
    sizes = {"small": 3, "large": 5000, "empty": 0, "last": 40}
    for name, size in sizes.items():
        values = np.arange(size, dtype=np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    constant = onnx.helper.make_attribute("value", model.graph.initializer[1])
    model.graph.node[0].attribute[0].CopyFrom(constant)
    model.metadata_props.add(key="author", value="someone")
    whole = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in (*model.graph.initializer[1:], model.graph.node[0].attribute[0].t):
        weights.WeightFile(tmp_path / "weights.bin").move_out(tensor)
    weights.save_with_weights(model, tmp_path, tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx", load_external_data=False) == whole


def test_more_weights_are_saved_than_files_can_be_open(tmp_path):
    model, file = onnx.ModelProto(), weights.WeightFile(tmp_path / "weights.bin")
    model.graph.initializer.extend(file.store(str(n), np.full(1024, n, "f4")) for n in range(1500))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        weights.save_with_weights(model, tmp_path, tmp_path / "saved.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    saved = onnx.load(tmp_path / "saved.onnx").graph.initializer
    assert [onnx.numpy_helper.to_array(each)[-1] for each in saved] == list(range(1500))


def test_a_fix_neither_builds_the_original_again_to_grade_it_nor_repeats_a_pass(
    tmp_path, monkeypatch
):
    passes, evaluate = [], Interpreter.__call__

    def counted(self, experiment, question):
        if question.narrow and len(experiment.nodes) > 3:
            passes.append(experiment.feeds["x"].tobytes())
        return evaluate(self, experiment, question)

    class Half:
        name = "half"

        def build(self, model):
            return functools.partial(ReferenceEvaluator(model).run, None)

    monkeypatch.setattr(Interpreter, "__call__", counted)
    monkeypatch.setattr(expected, "_FEW_NODES", 0)
    text = "g (float16[16] x) => (float16[16] y) { a = Abs(x)  b = Mul(a, a)  y = Sqrt(b) }"
    engine = CustomEngine(Half())
    engine.info = dataclasses.replace(engine.info, gpu="simulated", repeat_seconds=0.0)
    feeds = {"x": np.linspace(-900.5, 700, 16).astype(np.float16)}
    fix = functools.partial(repair, tmp_path / "fixed.onnx")
    with np.errstate(all="ignore"):
        found = simulate(parse(text), feeds, engine, afterwards=fix, to_cure=True)
    assert found.fix.status == "fixed"
    assert "check the original" not in [build.step for build in found.experiments]
    assert len(passes) == len(set(passes)) == 3


@pytest.mark.parametrize(("factor", "most_runs"), [(3, 2), (1.05, 6)])
def test_a_large_tensor_that_is_far_off_needs_the_fewest_rounded_runs(
    monkeypatch, factor, most_runs
):
    runs, evaluate = [], Interpreter.__call__

    def counted(self, experiment, question):
        runs.append(question.rounded_runs)
        return evaluate(self, experiment, question)

    def judge(model, session, record):
        expected = model.trial({"x": -x}).expected
        monkeypatch.setattr(Interpreter, "__call__", counted)
        assert expected.judge({"y": factor * np.tanh(-x)})["y"].wrong

    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    model = parse("g (float[256,256] x) => (float[256,256] y) { y = Tanh(x) }")
    simulate(model, {"x": x}, TamperedEngine(), afterwards=judge)
    assert max(runs) == most_runs


def test_a_slow_engine_is_timed_by_three_runs(monkeypatch):
    now, lengths = [0.0], iter([0.9, 0.5, 0.25])
    monkeypatch.setattr("time.perf_counter", lambda: sum(now))
    assert seconds_a_run(lambda: now.append(next(lengths))) == pytest.approx(0.25)


def test_the_reference_tells_how_far_it_is_and_keeps_to_the_time_limit(tmp_path):
    class Watching(Budget):
        def busy(self, *arguments):
            self.told = arguments
            return super().busy(*arguments)

    nodes = "  ".join(f"t{n + 1} = MatMul(t{n}, t0)" for n in range(400))
    graph = Graph(parse(f"g (float[n,n] t0) => (float[n,n] t400) {{ {nodes} }}"), tmp_path)
    slow = Experiment(frozenset(range(400)), ("t400",), {"t0": np.eye(1024, dtype=np.float32)})
    reference = RemoteReference("cpu", tmp_path, tmp_path / "log", budget := Watching())
    try:
        reference.describe()
        budget.time_limit = budget.seconds + 0.6
        with pytest.raises(InconclusiveError, match="time limit"):
            reference.bind(graph, 10)(slow, Question(24))
    finally:
        reference.close()
    assert budget.told == ("envelope", 400) and not budget.tasks
