import os

import numpy as np
import onnx
import pytest
from onnx import helper

from bisect_trt.core.experiment import BuildConfig, Experiment
from bisect_trt.errors import InputError
from bisect_trt.graph import precision
from bisect_trt.graph.extract import extract
from bisect_trt.graph.load import prepare, read_model
from bisect_trt.graph.match import difference
from fixtures.builder import Builder
from fixtures.faults import REVERSED_NORM, reversed_norm
from tests.support import FIXTURES, ON_ORT, parse


def wide_model():
    b = Builder()
    return b.model(
        b.dense_blocks(reversed_norm(b, b.dense_blocks(b.input("x", (2, 64)), 64, 2), 64), 64, 2)
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "nothing in the model makes"),
        ("a = Add(x, y)  y = Neg(a)", "cycle"),
        ("y = Neg(x)  y = Abs(x)", "twice"),
        ("a = Neg(x)", "makes its output"),
        ("y = Add(x)", "not valid ONNX"),
        (
            "y = If(x) <then_branch = t () => (float[2] r) { r = Neg(x) }>",
            "'else_branch' is missing",
        ),
        ("a = Cast<to=127>(x)  y = Cast<to=1>(a)", "a type that ONNX lacks"),
        ("i = Cast<to=7>(x)  y = Add(x, i)", "mix FLOAT and INT64"),
    ],
)
def test_an_invalid_model_is_refused_with_the_cause(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        prepare(
            parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"), tmp_path / "m.onnx", tmp_path
        )


@pytest.mark.parametrize("location", ["../secret", "{outside}", "link", "absent", "short"])
def test_external_data_must_lie_whole_inside_the_models_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "secret").write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "short").write_bytes(bytes(4))
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    weight = model.graph.initializer.add(name="w", dims=[2], data_type=1, data_location=1)
    weight.external_data.add(key="location", value=location.format(outside=tmp_path / "secret"))
    with pytest.raises(InputError, match=r"outside the model's folder|missing|too short"):
        prepare(model, folder / "m.onnx", tmp_path)


def test_absurd_sizes_are_refused_before_anything_is_allocated(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.add(name="w", dims=[2**20, 2**20], data_type=1)
    with pytest.raises(InputError, match="over the limit"):
        prepare(model, tmp_path / "m.onnx", tmp_path)

    model = parse("g (float[2] x) => (float[2] y) { y = acme.f0(x) }")
    for level in range(10):
        calls = [helper.make_node(f"f{level + 1}", ["a"], ["b"], domain="acme")] * 10
        model.functions.append(helper.make_function("acme", f"f{level}", ["a"], ["b"], calls, []))
    with pytest.raises(InputError, match="more than 1,000,000 nodes"):
        prepare(model, tmp_path / "m.onnx", tmp_path)


def _external(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=100)


def _unnamed(model, path):
    for node in model.graph.node:
        node.name = node.name if node.name in REVERSED_NORM else ""
    onnx.save(model, path)


def _constants_as_nodes(model, path):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    model.graph.ClearField("initializer")
    model.graph.node.extend(nodes)
    onnx.save(model, path)


@pytest.mark.parametrize("save", [_external, _unnamed, _constants_as_nodes])
def test_a_fault_is_found_however_the_model_was_saved(command, tmp_path, save):
    (folder := tmp_path / "model").mkdir()
    save(wide_model(), folder / "m.onnx")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert command("run", folder / "m.onnx", *ON_ORT).named == [REVERSED_NORM]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "text",
    [
        '<ir_version: 3, opset_import: ["": 6]> g (float[2] x) => (float[2] y) { y = Relu(x) }',
        """<ir_version: 9, opset_import: ["": 18, "acme": 1]> g (float[2] x) => (float[2] y)
        { y = acme.Twice(x) }
        <domain: "acme", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""",
        '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) '
        "<float top = {1}> { y = Clip(x, , top) }",
    ],
    ids=["old opset", "local function", "optional input"],
)
def test_older_and_rarer_forms_run(command, tmp_path, text):
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    assert command("run", "m.onnx", *ON_ORT).status == 0


def test_an_experiment_refers_to_weights_and_does_not_copy_them(tmp_path):
    graph = prepare(wide_model(), tmp_path / "m.onnx", tmp_path)
    whole = Experiment(
        frozenset(range(len(graph.nodes))), graph.outputs, {"x": np.zeros((2, 64), "f4")}
    )
    assert extract(graph, whole).model.ByteSize() < 64 * 64 * 4


def test_lowering_keeps_the_interface_and_leaves_size_arithmetic_in_float32(tmp_path):
    model = parse("""g (float[1,1,4,4] x) => (float[] y) <float half = {0.5}, float huge = {1e9}> {
        dims = Shape(x)  sizes = Cast<to=1>(dims)  halved = Mul(sizes, half)
        up = Ceil(halved)  size = Cast<to=7>(up)
        small = Resize(x, , , size)  y = Min(small, huge) }""")
    graph = prepare(model, tmp_path / "m.onnx", tmp_path)
    whole = Experiment(
        frozenset(range(7)), ("y",), {"x": np.zeros((1, 1, 4, 4), "f4")}, config=BuildConfig("fp16")
    )
    lowered, wanted = extract(graph, whole).model, precision.node_types(graph, whole)
    precision.retype(lowered, graph, wanted, precision.weight_converter(graph, None))
    assert {"small", "y"} <= set(wanted) and not {"sizes", "halved", "up"} & set(wanted)
    onnx.shape_inference.infer_shapes(lowered, check_type=True, strict_mode=True)
    assert [onnx.numpy_helper.to_array(t).item() for t in lowered.graph.initializer] == [0.5, 65504]


def test_two_exports_are_matched_by_structure_when_every_name_differs(tmp_path):
    o1, o3 = (read_model(FIXTURES / f"extra_heads/{stem}.onnx") for stem in ("o1", "o3"))
    o1 = onnx.compose.add_prefix(o1, "other_")
    graphs = [prepare(model, tmp_path / "m.onnx", tmp_path) for model in (o3, o1)]
    found = difference(*graphs)
    assert (found.extra_outputs, found.missing_outputs) == (("summary_out", "mask_out"), ())
    assert found.twins["other_features_out"] == "features_out"


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("m.pt", b"\x80\x02", "a PyTorch file.*torch.onnx.export"),
        ("m.pt2", b"PK\x03\x04", "a PyTorch file"),
        ("m.onnx", b"PK\x03\x04", "a ZIP archive"),
        ("m.engine", b"\0\0", "TensorRT engine.*--engine"),
        ("m.bin", b"ftrt", "TensorRT engine"),
    ],
)
def test_another_kind_of_model_is_told_what_it_is(tmp_path, name, start, message):
    (tmp_path / name).write_bytes(start + bytes(64))
    with pytest.raises(InputError, match=message):
        read_model(tmp_path / name)


def test_a_model_in_a_pipe_is_refused_since_the_engine_would_find_it_empty(tmp_path):
    os.mkfifo(pipe := tmp_path / "model.onnx")
    with pytest.raises(InputError, match="is a pipe"):
        read_model(pipe)
