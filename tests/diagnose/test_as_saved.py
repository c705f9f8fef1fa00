"""The verdict is that of the user's own file, however it was saved.

The plain builds here use ONNX Runtime and TensorRT-RTX directly, and nothing of the package.
"""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import bisect_trt
from bisect_trt.core.findings import FileChange
from bisect_trt.core.options import Request
from fixtures.builder import Builder
from fixtures.faults import reversed_norm
from tests.support import ON_ORT, parse
from tests.warm import warm_workers

TYPES = [np.dtype(name) for name in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split()]
TYPES.append(np.dtype(ml_dtypes.bfloat16))
ROWS, WIDTH = 5, 32
PLAIN_BUILD = """
import json, sys, tensorrt_rtx as trt
logger, builds = trt.Logger(trt.Logger.INTERNAL_ERROR), []
builder = trt.Builder(logger)
for path in sys.argv[1:]:
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
    profile.set_shape("x", *[(5, 32)] * 3)
    config.add_optimization_profile(profile)
    parsed = parser.parse_from_file(path)
    builds.append(bool(parsed and builder.build_serialized_network(network, config)))
print("\\n" + json.dumps(builds))
"""


def network(seed, dtype, fault=None):
    """Reads its own batch size, so that a stale annotation matters. Also gives the model's `h`."""
    b = Builder(seed)
    h = b.dense_blocks(b.input("x", ("rows", WIDTH)), WIDTH, 1)
    rows = b.op("Cast", b.op("Gather", b.op("Shape", h), np.array(0)), to=1)
    b.weights.append(numpy_helper.from_array(b.rng.integers(0, 2, (128, WIDTH)).astype(dtype), "w"))
    table = b.op("ReduceMean", b.op("Cast", "w", to=1), np.array([0]))
    y = b.op("Add", b.op("Div", h, rows), table)
    return b.model(b.op("Tanh", fault(b, y) if fault else y)), h


def annotate(model, stale=None):
    model.CopyFrom(onnx.shape_inference.infer_shapes(model))
    for value in model.graph.value_info:
        if value.name == stale:
            value.type.tensor_type.shape.dim[0].dim_value = 1


def as_constant_nodes(model):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    nodes += model.graph.node
    model.graph.ClearField("initializer")
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )


def with_function(model):
    body = [helper.make_node("Tanh", ["a"], ["b"])]
    model.functions.append(helper.make_function("f", "F", ["a"], ["b"], body, model.opset_import))
    model.opset_import.add(domain="f", version=1)
    model.graph.node[-1].op_type, model.graph.node[-1].domain = "F", "f"


def exported(seed, folder, fault):
    """Every type comes inline and external. The other forms are drawn."""
    rng = np.random.default_rng(seed)
    model, h = network(seed, TYPES[seed // 2 % len(TYPES)], fault if rng.random() < 0.25 else None)
    if rng.random() < 0.7:
        annotate(model, h if rng.random() < 0.5 else None)
    [as_constant_nodes, as_inputs, lambda model: None][rng.integers(3)](model)
    if rng.random() < 0.3:
        with_function(model)
    for node in model.graph.node if rng.random() < 0.3 else ():
        node.name = ""
    path = folder / f"{seed}.onnx"
    external = {"location": f"{seed}.data", "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=bool(seed % 2), **external)
    np.save(folder / f"{seed}.npy", rng.standard_normal((ROWS, WIDTH), np.float32))
    return path


def plain_verdict(path):
    feeds = {"x": np.load(path.with_suffix(".npy"))}
    bare, options = onnx.load(path), ort.SessionOptions()
    bare.graph.ClearField("value_info")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    right = ort.InferenceSession(bare.SerializeToString(), options, providers).run(None, feeds)
    try:
        got = ort.InferenceSession(path, providers=providers).run(None, feeds)
    except Exception:
        return "fails"
    return "agree" if np.allclose(got, right, atol=1e-3) else "diverge"


def ours(paths, candidate):
    with warm_workers(candidate) as run:
        return [run(Request(path, [str(path.with_suffix(".npy"))])) for path in paths]


def test_the_verdict_on_onnx_runtime_is_that_of_a_plain_session(tmp_path):
    ort.set_default_logger_severity(4)
    paths = [exported(s, tmp_path, lambda b, y: reversed_norm(b, y, WIDTH)) for s in range(26)]
    plain = [plain_verdict(path) for path in paths]
    assert [found.verdict for found in ours(paths, "onnxruntime")] == plain
    assert {"agree", "diverge"} <= set(plain)


@pytest.mark.builder
def test_a_model_fails_on_tensorrt_only_if_a_plain_build_does(tmp_path):
    def capitals(b, y):
        return b.op("Einsum", y, np.eye(WIDTH), equation="AB,BC->AC")

    paths = [exported(seed, tmp_path, capitals) for seed in range(26)]
    said = subprocess.check_output([sys.executable, "-c", PLAIN_BUILD, *paths], text=True)
    builds = json.loads(said.splitlines()[-1])
    assert [found.verdict != "fails" for found in ours(paths, "tensorrt-rtx")] == builds
    assert set(builds) == {True, False}


def test_a_stale_annotation_is_named_kept_in_the_bundle_and_removed_by_fix(command, tmp_path):
    model, h = network(0, np.float32)
    annotate(model, stale=h)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "m.npy", np.ones((ROWS, WIDTH), np.float32))
    result = command("run", "m.onnx", "-i", "m.npy", *ON_ORT, "--bundle", "b", "--json", "s.json")
    assert f"{h} is said to be float32 1x32, and is float32 5x32" in result.text
    assert "model, stale annotation, proven" in result.text and "verified by" in result.text
    assert command("fix", "s.json", "-o", "fixed.onnx").status == 0
    np.save(tmp_path / "fixed.npy", np.ones((ROWS, WIDTH), np.float32))
    assert [plain_verdict(tmp_path / n) for n in ("m.onnx", "fixed.onnx")] == ["diverge", "agree"]


def stale_in_a_branch():
    model = parse("""g (float[n,2] x, bool c) => (float[n,2] y) { y = If(c) <
        then_branch = t () => (float[n,2] r) <float[1,2] a> { a = Neg(x)  s = Shape(a)
            f = Cast<to=1>(s)  r = Mul(a, f) },
        else_branch = e () => (float[n,2] o) { o = Abs(x) }> }""")
    return model, FileChange("stale annotations", ("a",))


def repeated_names():
    model = parse("g (float[n,2] x, bool c) => (float[n,2] y) { a = Neg(x)  y = Abs(a) }")
    model.graph.node[1].name = "a"
    return model, FileChange("node names", ("a",))


def too_new():
    model = parse("g (float[n,2] x, bool c) => (float[n,2] y) { y = Abs(x) }")
    model.ir_version = 99
    return model, FileChange("IR version", ("99",))


def test_a_fault_of_the_file_is_blamed_on_no_node(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((3, 2), np.float32), c=np.array(True))
    with warm_workers("onnxruntime") as run:
        for model, change in (stale_in_a_branch(), repeated_names(), too_new()):
            onnx.save(model, tmp_path / "m.onnx")
            (found,) = run(Request(tmp_path / "m.onnx", [str(tmp_path / "in.npz")])).findings
            assert (found.cured_by, found.nodes, found.proven) == ((change,), (), True)


def test_a_right_annotation_is_kept_in_the_cuts_that_need_it():
    model = parse("""g (float[4,6] x, int64[2,1] sizes) => (float[] y) <int64[1] flat = {-1},
        float[6,4] b> { a = Neg(x)  s = Reshape(sizes, flat)  b = Reshape(a, s)  y = Abs(b) }""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    feeds = {"x": np.ones((4, 6), np.float32), "sizes": np.array([[6], [4]])}
    (found,) = bisect_trt.run(model, feeds, candidate="onnxruntime").findings
    assert [node.name for node in found.nodes] == ["s", "b"] and found.proven
    assert found.cured_by == (FileChange("annotations", ("b",)),)


@pytest.mark.builder
def test_an_external_float64_weight_is_named_and_its_reader_is_not(command, tmp_path):
    onnx.save(network(0, np.float64)[0], tmp_path / "m.onnx", save_as_external_data=True)
    result = command("run", "m.onnx", "--candidate", "tensorrt-rtx", "--bundle", "b")
    assert result.finding["cured_by"] == [{"kind": "external weights", "names": ["w"]}]
    assert result.named == [[]] and "verified by running" in result.text


def test_a_hugging_face_cache_is_read_through_its_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    model = network(0, np.float32, lambda b, y: reversed_norm(b, y, WIDTH))[0]
    onnx.save(model, blobs / "1f", save_as_external_data=True, location="model.onnx_data")
    (blobs / "model.onnx_data").rename(blobs / "2e")
    (snapshot / "model.onnx").symlink_to("../../blobs/1f")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2e")
    (found,) = bisect_trt.run(snapshot / "model.onnx", candidate="onnxruntime").findings
    assert found.proven and len(found.nodes) == 9

    (blobs / "2e").rename(tmp_path / "elsewhere")
    (blobs / "2e").symlink_to("../elsewhere")
    with pytest.raises(bisect_trt.BisectError, match="outside the model's folder"):
        bisect_trt.run(snapshot / "model.onnx", candidate="onnxruntime")
