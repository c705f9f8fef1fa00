import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import BuildConfig
from tests.fix.engines import fixed, refusing
from tests.fix.remedies import floats, model_of, operators
from tests.support import ON_ORT, run_on_ort

X = {"x": floats(np.random.default_rng(0), 40, 50)}


@pytest.mark.parametrize("precision", ["", "fp16"])
@pytest.mark.parametrize(
    "noise", ["RandomNormalLike<mean=3.0>(a)", "RandomUniform<shape=[40,50], low=2.0, high=4.0>()"]
)
def test_a_random_node_stays_in_the_verified_model(tmp_path, noise, precision):
    model = model_of(
        f"g (float[40,50] x) => (float[40,50] y) {{ a = Mish(x)  n = {noise}  y = Add(a, n) }}"
    )
    config = BuildConfig(precision=precision)
    fix = fixed(tmp_path / "f.onnx", model, X, refusing("Mish"), config=config)
    after = onnx.load(fix.path)
    onnx.checker.check_model(after, full_check=True)
    assert fix.status == "fixed" and noise.partition("<")[0] in operators(after)
    assert [value.name for value in after.graph.input] == ["x"]
    (drawn,) = run_on_ort(after, {"x": 0 * X["x"]})
    assert abs(drawn.mean() - 3) < 0.2 and drawn.std() > 0.4


@pytest.mark.parametrize(
    ("node", "said"), [("Bernoulli(a)", "cannot be recorded"), ("acme.Swirl(a)", "--definitions")]
)
def test_what_cannot_be_verified_is_said_before_any_build(command, tmp_path, node, said):
    model = model_of(f"g (float[3] x) => (float[3] y) {{ a = Sigmoid(x)  y = {node} }}")
    onnx.save(model, tmp_path / "m.onnx")
    result = command("fix", "m.onnx", "-o", "f.onnx", *ON_ORT)
    assert result.status == 3 and said in result.text and not result.json["experiments"]
