"""A refusal names its limit, and a deadline is the one that the user gave."""

from pathlib import Path

import onnx
import pytest
from onnx import helper

from bisect_trt.core.options import Request
from bisect_trt.errors import InputError
from bisect_trt.inputs.files import read_file
from bisect_trt.session.load import read_problem
from bisect_trt.session.start import budget_of
from tests.support import parse


def nested_ifs(depth):
    """Built in place, since protobuf refuses to copy a message that is so deep."""
    model = parse("g (bool c, float[2] x) => (float[2] y0) { y0 = Neg(x) }")
    graph = model.graph
    del graph.node[:]
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        for name, result in (("else_branch", f"e{level}"), ("then_branch", f"y{level + 1}")):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = result
            graph.output.append(helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, [2]))
        node.attribute[0].g.node.add(op_type="Neg", input=["x"], output=[f"e{level}"])
    graph.node.add(op_type="Abs", input=["x"], output=[f"y{depth}"])
    return model


def load(model, folder, **flags):
    (path := folder / "m.onnx").write_bytes(model.SerializeToString())
    return read_problem(Request(path, **flags), folder, [])


@pytest.mark.parametrize("depth", [25, 32, 200])
def test_bodies_may_nest_24_deep(tmp_path, depth):
    assert len(load(nested_ifs(24), tmp_path).graph.nodes) == 1
    with pytest.raises(InputError, match="more than 24 deep"):
        load(nested_ifs(depth), tmp_path)


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        ("163840", {}),
        ("n", {"shapes": ["x:163840x1"]}),
        ("n", {"opt_shapes": ["x:163840x1"]}),
    ],
)
def test_a_tensor_inside_the_model_is_held_to_the_limit_for_one_tensor(tmp_path, size, flags):
    model = parse(f"""g (float[{size},1] x) => (float[1,1] y) {{
        t = Transpose(x)  outer = MatMul(x, t)  y = ReduceMax(outer) }}""")
    with pytest.raises(
        InputError, match=r"'outer' \(163840x163840\) would take 100 GiB, .* 64 GiB"
    ):
        load(model, tmp_path, **flags)
    assert load(model, tmp_path, build_only=True, **flags).build_only


def test_a_protobuf_tensor_is_held_to_protobufs_limit(tmp_path):
    with (tmp_path / "x.pb").open("wb") as file:
        file.write(b"\x08\x01")
        file.truncate(5 * 10**9)  # It takes no room on the disk.
    with pytest.raises(InputError, match="over 2 GiB"):
        read_file(tmp_path / "x.pb")


@pytest.mark.parametrize(
    ("given", "whole", "small"), [(None, 1800, 120), (600, 600, 600), (9, 9, 9)]
)
def test_a_build_timeout_that_is_given_holds_for_small_cuts_too(given, whole, small):
    budget = budget_of(Request(Path(), build_timeout=given))
    assert (budget.deadline("build"), budget.deadline("build", share=0.001)) == (whole, small)
