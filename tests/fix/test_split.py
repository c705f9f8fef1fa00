import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt.experiment import Span
from bisect_trt.fix.partition import partition
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Fact
from tests.fix.engines import fixed, refusing
from tests.fix.remedies import SEEDS, floats, model_of, operators
from tests.support import run_on_ort, session_of

X = floats(np.random.default_rng(0), 4, 9, 9) / 2  # Too large for Det's rewrite.
BETWEEN = """g (float[n,9,9] x) => (float[k] y, float[n,9,9] z)
    <int64[2] axes = {1,2}, float limit = {0.1}> {
    a = Tanh(x)  det = Det(a)  b = Unsqueeze(det, axes)  c = Mul(b, x)  d = Mish(c)
    e = MatMul(d, x)  sizes = Shape(x)  z = Reshape(e, sizes)  keep = Greater(z, limit)
    where = NonZero(keep)  places = Transpose(where)  y = GatherND(z, places) }"""


def infer_on_onnxruntime(path):
    session = session_of(onnx.load(path))
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def assert_chain_is_the_model(folder, infer, x, tolerance):
    results = runpy.run_path(str(folder / "f_chain.py"))["chain"](infer)({"x": x})
    for name, expected in zip("yz", run_on_ort(model_of(BETWEEN), {"x": x}), strict=True):
        np.testing.assert_allclose(results[name], expected, tolerance, tolerance)


def test_the_largest_part_gets_its_own_remedies_and_profile_and_the_files_chain(tmp_path):
    path, engine = tmp_path / "f.onnx", refusing("Det", "NonZero", "Mish")
    profiles = ({"x": Span(((1, 9, 9), (4, 9, 9), (8, 9, 9)))},)
    refused = fixed(path, model_of(BETWEEN), {"x": X}, engine, profiles=profiles)
    assert refused.status == "not fixed" and "--split" in refused.next_step

    fix = fixed(path, model_of(BETWEEN), {"x": X}, engine, split=True, profiles=profiles)
    assert fix.status == "fixed" and [found.tensor for found in fix.after] == ["y", "z"]
    assert fix.changes[0].startswith("leave det and where to ONNX Runtime")
    assert "--maxShapes=det:8,x:8x9x9" in fix.flags
    assert [Path(part).name for part in fix.parts] == [
        "f.before.onnx",
        "f.after.onnx",
        "f_chain.py",
    ]
    assert {"MatMul", "Softplus"} <= set(operators(onnx.load(path)))
    assert_chain_is_the_model(tmp_path, infer_on_onnxruntime(path), X[:2] * 2, 1e-5)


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
    parts = partition(graph, avoided, dict.fromkeys(names, Fact((3,), "float32")))
    assert {f"t{index}" for index in avoided}.isdisjoint(parts.middle.index)
    values = {"x": floats(rng, 3)}
    for part in filter(None, (parts.before, parts.middle, parts.after)):
        results = run_on_ort(part.model, {name: values[name] for name in part.inputs})
        values.update(zip(part.outputs, results, strict=True))
    expected = run_on_ort(model, {"x": values["x"]})
    np.testing.assert_array_equal([values[name] for name in graph.outputs], expected)


def test_a_split_overwrites_none_of_its_files(command, tmp_path):
    onnx.save(model_of(BETWEEN), tmp_path / "m.onnx")
    (tmp_path / "f_chain.py").write_text("mine")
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
