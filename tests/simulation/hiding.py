"""Small models in which rounding, a tie, a fill value or a larger neighbour can hide a fault."""

import re

import numpy as np
import onnx.parser
from onnx import numpy_helper

from bisect_trt.engines.custom import CustomEngine
from bisect_trt.graph.index import all_nodes
from tests.simulation.harness import simulate
from tests.simulation.rounding import RoundingEngine

HIDDEN = "a = MatMul(x, w32x32a)  h = Relu(a)"
BOXES = "b = MatMul(h, w32x4)  boxes = Sigmoid(b)"
SCORES = "s = MatMul(h, w32x1)  scores = Reshape(s, flat)"
NUMBERS = """<float zero = {0}, float tenth = {0.1}, float two = {2}, float four = {4},
    float hundred = {100}, float pixels = {640}, float step = {0.03}, float overlap = {0.5},
    int64[1] flat = {-1}, int64[1] k = {120}, int64[1] many = {600}, int64 last = {2},
    int64[3] one_class = {1, 1, -1}, int64[3] one_image = {1, -1, 4}, int8 centre = {0},
    int64 turns = {3}>"""


def case(body, seed=0, rows=600, outputs="y", **weights):
    """Each `w32x4` in the text is a random weight of that shape."""
    rng = np.random.default_rng(seed)
    header = f'<ir_version: 10, opset_import: ["": 21]> g (float[{rows},32] x) => ({outputs})'
    model = onnx.parser.parse_model(f"{header} {NUMBERS} {{ {body} }}")
    for node in all_nodes(model.graph.node):
        node.name = node.output[0]
    for name in sorted({word.strip(",)") for word in body.split() if word.startswith("w32x")}):
        shape = 32, int(re.match(r"w32x(\d+)", name)[1])
        weights.setdefault(name, (rng.standard_normal(shape) / 5).astype(np.float32))
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    return model, {"x": rng.standard_normal((rows, 32)).astype(np.float32)}


def diagnose(model_and_feeds, faults=None, **options):
    factors = {name: (factor, 0) for name, factor in (faults or {}).items()}
    return simulate(*model_and_feeds, CustomEngine(RoundingEngine(factors)), **options)


def deep(blocks=20, end="y = Identity(x{0})"):
    block = """u{0} = MatMul(x{0}, w32x32_{0}a)  t{0} = Tanh(u{0})  v{0} = MatMul(t{0}, w32x32_{0}b)
        r{0} = Mul(v{0}, tenth)  x{1} = Add(x{0}, r{0}) """
    return (
        f"x0 = Identity(x) {''.join(block.format(n, n + 1) for n in range(blocks))}"
        + end.format(blocks)
    )


def quantised(layers=5):
    layer = """q{0} = QuantizeLinear(x{0}, step, centre)
        d{0} = DequantizeLinear(q{0}, step, centre)
        m{0} = MatMul(d{0}, w32x32_{0})  x{1} = Tanh(m{0}) """
    body = "".join(layer.format(n, n + 1) for n in range(layers))
    return f"x0 = Identity(x) {body} y = MatMul(x{layers}, w32x10)"


def only(place, shape, factor):
    factors = np.ones(shape, np.float32)
    factors[place] = factor
    return factors


TOP = f"{HIDDEN} {BOXES} {SCORES}  top, picks = TopK(scores, k)  y = Gather(boxes, picks)"
NMS = f"""{HIDDEN} {BOXES} {SCORES}  all = Reshape(boxes, one_image)  p = Reshape(s, one_class)
    kept = NonMaxSuppression<center_point_box = 1>(all, p, many, overlap)
    picks = Gather<axis = 1>(kept, last)  y = Gather(boxes, picks)"""
BESIDE = f"""{HIDDEN} {BOXES}  large = Mul(boxes, pixels)  c = MatMul(h, w32x1)  low = Sub(c, four)
    scores = Sigmoid(low)  y = Concat<axis = 1>(large, scores)"""
WHOLE = f"{HIDDEN} {BOXES}  large = Mul(boxes, pixels)  y = Cast<to = 7>(large)"
GATE = f"""{HIDDEN}  s = MatMul(h, w32x1)  open = Greater(s, zero)  v = MatMul(h, w32x32b)
    gated = Where(open, v, tenth)  y = MatMul(gated, w32x10)"""
LABELS = f"{HIDDEN}  logits = MatMul(h, w32x21)  y = ArgMax<axis = 1>(logits)"
MASKED = f"""{HIDDEN}  v = MatMul(h, w32x32b)  keep = Greater(x, two)  fill = Neg(hundred)
    y = Where(keep, v, fill)"""
# The model, the node that is wrong, and the factor by which it is.
KINDS = {
    "logits behind a mask": (MASKED, "v", 1.05),
    "boxes after TopK": (TOP, "boxes", 1.15),
    "boxes after NMS": (NMS, "boxes", 1.15),
    "lost scores beside boxes": (BESIDE, "scores", 0),
    "low scores beside boxes": (BESIDE, "scores", 0.9),
    "one integer box": (WHOLE, "boxes", only(40, (600, 1), 0)),
    "one row after a gate": (GATE, "y", only(77, (600, 1), 0)),
    "one class of a label map": (LABELS, "logits", only(3, 21, 1.1)),
    "faint in a deep model": (deep(), "v9", 1.015),
    "one channel in a deep model": (deep(), "u4", only(5, 32, 1.1)),
    "the head of a quantised model": (quantised(), "y", 1.05),
    "the middle of a quantised model": (quantised(), "m3", 1.1),
}
