import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from bisect_trt.core.experiment import BuildConfig, Outcome, Span, Status
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.split.arithmetic import arithmetic
from bisect_trt.fix.split.partition import Partition
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Evaluation, Fact
from tests.fix.engines import advice_for, fixed, refusing
from tests.fix.remedies import SEEDS, floats, model_of, operators
from tests.support import TamperedEngine, run_on_ort, session_of

RNG = np.random.default_rng(0)
X = floats(RNG, 4, 9, 9) / 2  # Too large for Det's rewrite.
BETWEEN = """g (float[n,9,9] x) => (float[k] y, float[n,9,9] z)
    <int64[2] axes = {1,2}, float limit = {0.1}> {
    det = Det(x)  b = Unsqueeze(det, axes)  c = Mul(b, x)  d = Mish(c)
    e = MatMul(d, x)  sizes = Shape(x)  z = Reshape(e, sizes)  keep = Greater(z, limit)
    where = NonZero(keep)  places = Transpose(where)  y = GatherND(z, places) }"""
# Rows are picked by the data between two products, and the second is the larger.
PICKING = """g (float[12,16] x) => (float[k,128] y) <int64 first = {0}, float zero = {0}> {
    a = MatMul(x, v)  gate = Gather<axis=1>(a, first)  keep = Greater(gate, zero)
    where = NonZero(keep)  places = Transpose(where)  rows = GatherND(a, places)
    b = MatMul(rows, w)  y = Tanh(b) }"""
WEIGHTS = {"v": np.eye(16, dtype=np.float32), "w": floats(RNG, 16, 128) / 4}


def picking(count):
    x = floats(np.random.default_rng(count), 12, 16)
    x[:, 0] = np.where(np.arange(12) < count, 1, -1)
    return {"x": x}


def infer_on_onnxruntime(path, calls=None):
    session = session_of(onnx.load(path))
    names = [output.name for output in session.get_outputs()]

    def infer(feeds):
        if calls is not None:
            calls.append(path.name)
        return dict(zip(names, session.run(names, feeds), strict=True))

    return infer


def chain_of(folder, infer):
    return runpy.run_path(str(folder / "f_chain.py"))["chain"](infer)


def assert_chain_is_the_model(folder, infer, x, tolerance):
    results = chain_of(folder, infer)({"x": x})
    for name, expected in zip("yz", run_on_ort(model_of(BETWEEN), {"x": x}), strict=True):
        np.testing.assert_allclose(results[name], expected, tolerance, tolerance)


def test_one_engine_gets_its_own_remedies_and_profile_and_the_files_chain(tmp_path):
    path, engine = tmp_path / "f.onnx", refusing("Det", "NonZero", "Mish")
    profiles = ({"x": Span(((1, 9, 9), (4, 9, 9), (8, 9, 9)))},)
    refused = fixed(path, model_of(BETWEEN), {"x": X}, engine, profiles=profiles)
    assert refused.status == "not fixed" and "--split" in refused.next_step

    fix = fixed(path, model_of(BETWEEN), {"x": X}, engine, split=True, profiles=profiles)
    assert fix.status == "fixed" and [found.tensor for found in fix.after] == ["y", "z"]
    assert fix.changes[0].startswith("leave det and where to ONNX Runtime")
    assert "--maxShapes=det:8,x:8x9x9" in fix.flags
    names = [Path(part).name for part in fix.parts]
    assert names == ["f.before.onnx", "f.after.onnx", "f_chain.py"]
    assert {"MatMul", "Softplus"} <= set(operators(onnx.load(path)))
    assert_chain_is_the_model(tmp_path, infer_on_onnxruntime(path), X[:2] * 2, 1e-5)


@pytest.mark.parametrize("seen", [0, 5])
def test_an_engine_takes_over_again_for_as_many_rows_as_there_can_be(tmp_path, seen):
    model, path = model_of(PICKING, **WEIGHTS), tmp_path / "f.onnx"
    fix = fixed(path, model, picking(seen), refusing("NonZero"), split=True)
    assert fix.status == "fixed"
    assert [stage.on_engine for stage in fix.stages] == [True, False, True]
    assert sum(stage.share for stage in fix.stages if stage.on_engine) > 0.9
    assert {"--minShapes=rows:1x16", "--maxShapes=rows:12x16"} <= set(fix.stages[2].flags)

    calls, files = [], [Path(stage.path) for stage in fix.stages if stage.on_engine]
    run = chain_of(tmp_path, {file.name: infer_on_onnxruntime(file, calls) for file in files})
    for count, engines in ((12, 2), (1, 2), (0, 1)):  # No engine is given an empty tensor.
        calls.clear()
        np.testing.assert_allclose(run(picking(count))["y"], *run_on_ort(model, picking(count)))
        assert len(calls) == engines


def test_a_program_that_builds_only_the_main_engine_still_gets_the_results(tmp_path):
    model, path = model_of(PICKING, **WEIGHTS), tmp_path / "f.onnx"
    fixed(path, model, picking(5), refusing("NonZero"), split=True)
    with pytest.warns(match="f.engine1.onnx was given no engine"):
        run = chain_of(tmp_path, infer_on_onnxruntime(path))
    np.testing.assert_allclose(run(picking(7))["y"], *run_on_ort(model, picking(7)))
    with pytest.raises(ValueError, match="The engines of this chain are"):
        chain_of(tmp_path, {"other.onnx": print})


def test_a_length_with_no_limit_gets_headroom_and_random_nodes_stay(tmp_path):
    model = model_of(
        """g (float[8,16] x) => (float[k,128] y) <int64 zero = {0}, int64 one = {1}> {
        a = MatMul(x, v)  sum = ReduceL1<keepdims=0>(a)  whole = Floor(sum)  n = Cast<to=7>(whole)
        ticks = Range(zero, n, one)  tick = Mod(ticks, one)  rows = Gather(a, tick)
        b = MatMul(rows, w)  noise = RandomUniformLike<high=0.001>(b)  y = Add(b, noise) }""",
        **WEIGHTS,
    )
    x = {"x": np.full((8, 16), 4.5 / 128, np.float32)}

    def edit(node, build):
        if node.name == "ticks":
            return Outcome(Status.PARSE_ERROR, stage="parse", named_nodes={"ticks": "refused"})
        return None

    fix = fixed(tmp_path / "f.onnx", model, x, TamperedEngine(edit), split=True)
    assert fix.status == "fixed" and "--maxShapes=rows:8x16" in fix.flags
    written = onnx.load(fix.path)
    assert "RandomUniformLike" in operators(written) and len(written.graph.input) == 1

    files = [Path(stage.path) for stage in fix.stages if stage.on_engine]
    run = chain_of(tmp_path, {file.name: infer_on_onnxruntime(file) for file in files})
    longer = {"x": 5 * x["x"]}
    with pytest.warns(match="beyond its profile"):
        found = run(longer)["y"]
    np.testing.assert_allclose(found, *run_on_ort(model, longer), atol=0.002)


def test_a_stage_that_no_remedy_makes_right_is_not_left_to_the_engine(tmp_path):
    def edit(node, build):
        if node.op_type == "Tanh":
            node.op_type = "Sigmoid"
        return refusing("NonZero").edit(node, build)

    model = model_of(PICKING, **WEIGHTS)
    fix = fixed(tmp_path / "f.onnx", model, picking(5), TamperedEngine(edit), split=True)
    on_engines = (onnx.load(stage.path) for stage in fix.stages if stage.on_engine)
    assert fix.status == "fixed" and not any("Tanh" in operators(each) for each in on_engines)


def test_each_engine_of_a_split_is_converted(tmp_path):
    model, config = model_of(PICKING, **WEIGHTS), BuildConfig(precision="fp16")
    path, engine = tmp_path / "f.onnx", refusing("NonZero")
    fix = fixed(path, model, picking(5), engine, split=True, config=config)
    files = [Path(stage.path) for stage in fix.stages if stage.on_engine]
    for file in files:
        assert TensorProto.FLOAT16 in {each.data_type for each in onnx.load(file).graph.initializer}
    run = chain_of(tmp_path, {file.name: infer_on_onnxruntime(file) for file in files})
    np.testing.assert_allclose(run(picking(9))["y"], *run_on_ort(model, picking(9)), atol=0.01)


def test_no_split_is_written_that_misses_the_users_criterion(tmp_path):
    model, engine = model_of(PICKING, **WEIGHTS), refusing("NonZero")
    with pytest.raises(InconclusiveError, match="y misses your criterion"):
        fixed(tmp_path / "f.onnx", model, picking(5), engine, split=True, judge=lambda *_: False)
    assert not list(tmp_path.iterdir())


def test_run_suggests_a_split_for_a_node_that_does_not_build():
    engine = refusing("Tanh", named=False)
    assert "--split" in advice_for(model_of(PICKING, **WEIGHTS), picking(5), engine)


def test_arithmetic_counts_the_terms_of_products_and_the_trips_of_loops():
    model = model_of(
        """g (float[4,16] x) => (float[4,16] y) <int64 trips = {5}> {
        a = MatMul(x, v)  b = Transpose(a)  c = Relu(a)
        y = Loop(trips, , c) <body = step (int64 i, bool on, float[4,16] h)
            => (bool again, float[4,16] next) { next = MatMul(h, v)  again = Identity(on) }> }""",
        **WEIGHTS,
    )
    facts = {name: Fact((4, 16), "float32") for name in "xabcy"}
    assert arithmetic(Graph(model, Path()), facts) == [2048, 0, 64, 5 * 2048]


def test_with_nothing_left_for_the_engine_there_is_no_split(tmp_path):
    model = model_of("g (float[4,9,9] x) => (float[4] y) { y = Det(x) }")
    fix = fixed(tmp_path / "f.onnx", model, {"x": X}, refusing("Det"), split=True)
    assert fix.status == "not fixed" and not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_parts_of_any_graph_compute_what_it_does(seed):
    rng = np.random.default_rng(seed)
    names, lines = ["x", "w"], []
    for number in range(14):
        one, other = rng.choice(names[-3:]), rng.choice(names[:1] + names[-6:])
        lines.append(f"t{number} = {rng.choice(['Add', 'Sub', 'Max'])}({one}, {other})")
        names.append(f"t{number}")
    outputs = ", ".join(f"float[3] {name}" for name in ("t13", rng.choice(names[2:-1])))
    model = model_of(f"g (float[3] x) => ({outputs}) {{ {'  '.join(lines)} }}", w=floats(rng, 3))
    graph, avoided = Graph(model, Path()), set(rng.choice(14, 2).tolist())
    facts = dict.fromkeys(names, Fact((3,), "float32"))
    partition = Partition(graph, avoided, Evaluation(facts=facts))
    values = {"x": floats(rng, 3)}
    for number, stage in enumerate(partition.stages):
        assert not (stage.on_engine and avoided & stage.nodes)
        assert not number or stage.on_engine != partition.stages[number - 1].on_engine
        inputs = {n: helper.make_tensor_value_info(n, TensorProto.FLOAT, [3]) for n in stage.inputs}
        part = partition.model_of(stage, inputs).model
        results = run_on_ort(part, {name: values[name] for name in stage.inputs})
        values.update(zip(stage.outputs, results, strict=True))
    expected = run_on_ort(model, {"x": values["x"]})
    np.testing.assert_array_equal([values[name] for name in graph.outputs], expected)


@pytest.mark.parametrize("name", ["f_chain.py", "f.engine2.onnx"])
def test_a_split_overwrites_none_of_its_files(command, tmp_path, name):
    onnx.save(model_of(BETWEEN), tmp_path / "m.onnx")
    (tmp_path / name).write_text("mine")
    result = command("fix", "m.onnx", "-o", "f.onnx", "--split")
    assert result.status == 2 and "never overwrites" in result.err


@pytest.mark.gpu
def test_the_chain_runs_a_real_engine(command, tmp_path, monkeypatch):
    model = model_of(BETWEEN)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    result = command("fix", "m.onnx", "--input", "x.npy", "-o", "f.onnx", "--split")
    assert result.json["fix"]["status"] == "fixed", result.out

    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    from polygraphy.backend.trt import EngineFromNetwork, NetworkFromOnnxPath, TrtRunner

    with TrtRunner(EngineFromNetwork(NetworkFromOnnxPath(str(tmp_path / "f.onnx")))) as runner:
        assert_chain_is_the_model(tmp_path, runner.infer, X, 1e-2)
