import numpy as np
import onnx
import onnxruntime as ort
import pytest

from bisect_trt.core.experiment import Outcome, Status
from tests.fix.engines import advice_for, refusing
from tests.fix.remedies import floats, model_of
from tests.simulation.harness import simulate
from tests.support import FIXTURES, ON_ORT, TamperedEngine, run_on_ort

X = {"x": floats(np.random.default_rng(0), 3, 3)}


def advice(nodes, refused):
    model = model_of(
        f"g (float[3,3] x) => (float[] y) <int32[1] bias = {{7}}, float s = {{0.5}}> {{{nodes}}}"
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return advice_for(model, X, refusing(refused, tensorrt=True))


@pytest.mark.parametrize(
    ("nodes", "refused", "said", "unsaid"),
    [
        ("a = Neg(x)  y = Mish(a)", "Mish", "`bisect-trt fix` can try to expand y", "--split"),
        ("a = Neg(x)  y = Erf(a)", "Erf", "`bisect-trt fix --split` can", "can try"),
        ("y = Erf(x)", "Erf", "Write that part with other operators", "bisect-trt fix"),
        ("a = Neg(x)  y = acme.Swirl(a)", "Swirl", "--plugins", "bisect-trt fix"),
        ("y = com.microsoft.Inverse(x)", "Inverse", "without its optimiser", "bisect-trt fix"),
        ("y = DequantizeLinear(bias, s)", "DequantizeLinear", "bias left in float", "--split"),
    ],
)
def test_fix_is_promised_only_where_it_has_something_to_try(nodes, refused, said, unsaid):
    step = advice(nodes, refused)
    assert said in step and unsaid not in step


@pytest.mark.parametrize(
    ("node", "indices", "said"),
    [
        ("Gather<axis=1>", [2, -4], "index -4 in i is out of range: axis 1 of x has 3"),
        ("GatherND", [[0, 1], [2, 3]], "index 3 in i is out of range: axis 1 of x has 3"),
    ],
)
def test_an_index_that_is_out_of_range_is_named(node, indices, said):
    shape = list(np.shape(indices))
    model = model_of(f"g (float[3,3] x, int64{shape} i) => (float[] y) {{ y = {node}(x, i) }}")
    assert said in advice_for(model, {**X, "i": np.array(indices)}, TamperedEngine())


def test_a_node_that_fails_only_inside_an_if_is_named():
    def edit(node, build):
        if node.op_type == "Tanh" and any(n.op_type == "If" for n in build.model.graph.node):
            return Outcome(Status.BUILD_ERROR, stage="build", message="not in a branch")
        return None

    model = model_of(
        """g (float[3,3] x, bool flag) => (float[3,3] y) { y = If(flag) <
            then_branch = t () => (float[3,3] a) { a = Neg(x) },
            else_branch = e () => (float[3,3] d) { b = Abs(x)  c = Tanh(b)  d = Exp(c) }> }"""
    )
    (finding,) = simulate(model, {**X, "flag": np.array(True)}, TamperedEngine(edit)).findings
    assert [(node.name, node.inside) for node in finding.nodes] == [("c", ("y",))]


def test_the_optimiser_pass_that_is_named_cures_plain_onnx_runtime(run_fixture):
    step = run_fixture("sign_flip", *ON_ORT).finding["next_step"]
    names = (
        step.partition("disabled_optimizers=[")[2].partition("]")[0].replace("'", "").split(", ")
    )
    assert all("LayerNormFusion" in name for name in names)
    path, feeds = FIXTURES / "sign_flip/model.onnx", {"x": np.load(FIXTURES / "sign_flip/bug.npy")}
    session = ort.InferenceSession(path, None, ["CPUExecutionProvider"], disabled_optimizers=names)
    expected = run_on_ort(onnx.load(path), feeds)
    np.testing.assert_allclose(session.run(None, feeds), expected, atol=1e-4)
