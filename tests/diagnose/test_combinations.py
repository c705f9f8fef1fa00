"""Draws a model, a fault and some flags. No flag may lose the fault, or accuse its healthy twin."""

import dataclasses
import random

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.files import Stored
from bisect_trt.numerics.compare import Tolerance
from bisect_trt.trial.context import SearchOptions
from tests.diagnose.scripted import Scripted, model_of, normal, profile, proven
from tests.simulation.harness import simulate
from tests.support import run_on_ort

BLOCKS = (
    "m{n} = MatMul(x{n}, w{n})  x{next} = Tanh(m{n})",
    "m{n} = MatMul(x{n}, w{n})  r{n} = Relu(m{n})  x{next} = Add(x{n}, r{n})",
    "m{n} = MatMul(x{n}, w{n})  g{n} = Sigmoid(m{n})  x{next} = Mul(g{n}, x{n})",
    "l{n} = LayerNormalization(x{n}, ones)  m{n} = MatMul(l{n}, w{n})  x{next} = Add(x{n}, m{n})",
)
HEADS = {
    "logits": "y = MatMul(x{n}, head)",
    "offset": "z = MatMul(x{n}, head)  y = Add(z, offset)",
    "probabilities": "z = MatMul(x{n}, head)  y = Softmax(z)",
    "label": "z = MatMul(x{n}, head)  y = ArgMax<axis = 1>(z)",
    "best": "z = MatMul(x{n}, head)  top, y = TopK(z, three)",
}
FAULTS = {
    "scale": lambda y: y * 1.25,
    "shift": lambda y: y + 0.3,
    "channel": lambda y: y * (np.arange(y.shape[-1]) != 3),
    "sign": lambda y: -y,
}
FLAGS = "fp16 profile sample expected actual criterion engine_file binary rebuilds".split()


class WithEngineFile(CustomEngine):
    """Builds with one candidate, and stands for the user's engine file with another."""

    def __init__(self, ours, theirs):
        super().__init__(ours)
        self.ours, self.theirs = ours, theirs

    def build(self, build):
        self._candidate = self.theirs if build.experiment.engine_file else self.ours
        return super().build(build)


@dataclasses.dataclass
class Drawn:
    model: onnx.ModelProto
    head: str
    faulty: Scripted
    node: str
    flags: list[str]


def draw(seed):
    rng = random.Random(seed)
    depth, head = rng.randint(1, 4), rng.choice(list(HEADS))
    body = "  ".join(rng.choice(BLOCKS).format(n=n, next=n + 1) for n in range(depth))
    model = model_of(
        f"g (float[n, 16] x0) => (y) {{ {body}  {HEADS[head].format(n=depth)} }}",
        **{f"w{n}": (16, 16) for n in range(depth)},
        head=(16, 10),
        ones=np.ones(16, np.float32),
        offset=np.float32(300),
        three=np.array([3]),
    )
    node = f"m{rng.randrange(depth)}"
    flags = [flag for flag in FLAGS if rng.random() < 0.35]
    return Drawn(model, head, Scripted({node: rng.choice(list(FAULTS.values()))}), node, flags)


def run(drawn, flags, ours, theirs, file):
    feeds = {"x0": normal(3, 16)}
    right = run_on_ort(drawn.model, feeds)[0]
    samples = [Sample("first", feeds, {"y": right} if "expected" in flags else {})]
    problem = {"config": BuildConfig("fp16" if "fp16" in flags else "")}
    if "actual" in flags:
        problem["actual"] = {"y": Stored("y", right, file.with_name("y.npy"))}
    elif "sample" in flags:  # On zeros, most of these faults change nothing.
        samples.insert(0, Sample("zeros", {"x0": np.zeros((3, 16), np.float32)}))
    if "profile" in flags:
        problem["profiles"] = profile(x0=((1, 16), (6, 16)))
    if "engine_file" in flags:
        problem["engine_file"] = str(file)
    if "criterion" in flags and drawn.head == "logits":  # Rounding meets it, and no fault does.
        problem["judge"] = Tolerance(atol=0.01 * np.abs(right).max())
    options = SearchOptions(binary="binary" in flags, rebuilds=2 if "rebuilds" in flags else None)
    engine = WithEngineFile(ours, theirs)
    return simulate(drawn.model, {}, engine, options=options, samples=samples, **problem)


@pytest.mark.parametrize("seed", range(30))
def test_no_flags_lose_a_fault_or_accuse_its_healthy_twin(seed, tmp_path):
    drawn, healthy = draw(seed), Scripted()
    (file := tmp_path / "user.plan").write_bytes(b"plan")

    twin = run(drawn, drawn.flags, healthy, healthy, file)
    assert (twin.verdict, twin.findings) == ("agree", ()), twin.summary
    for flags in ([], drawn.flags):
        found = run(drawn, flags, drawn.faulty, drawn.faulty, file)
        assert found.verdict == "diverge", (flags, found.summary)
        assert drawn.node in [node.name for each in found.findings for node in each.nodes]
        assert set(proven(found)) <= {drawn.node}
    if drawn.head == "logits":
        in_the_file = run(drawn, [*drawn.flags, "engine_file"], healthy, drawn.faulty, file)
        assert (in_the_file.verdict, in_the_file.findings) == ("inconclusive", ())
