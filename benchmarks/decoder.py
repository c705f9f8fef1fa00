"""Writes a decoder in FP16 with seeded weights, node for node much as PyTorch exports Llama.

At the default sizes it has the width of Llama 3.2 1B, and is 3.0 GB at 16 layers.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bisect_trt.graph.weights import WeightFile

TOKENS, HEAD, GROUP = 128, 64, 4
HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
# Drawing a billion numbers takes longer than a run. A prime count never lines up with a row.
DRAWN = 8_388_617


@dataclass(frozen=True)
class Sizes:
    layers: int = 16
    width: int = 2048
    vocabulary: int = 128256


class Decoder:
    def __init__(self, sizes, file):
        self.sizes, self.file = sizes, file
        self.nodes, self.weights = [], []
        self.rng = np.random.default_rng(0)
        spread = 0.9 / sizes.width**0.5
        self.drawn = (spread * self.rng.standard_normal(DRAWN, np.float32)).astype(np.float16)
        angles = np.outer(np.arange(TOKENS), 1e4 ** -np.linspace(0, 1, HEAD // 2, endpoint=False))
        self.cos, self.sin = (self.constant(np.tile(f(angles), 2)) for f in (np.cos, np.sin))
        self.mask = self.constant(np.triu(np.full((TOKENS, TOKENS), -65504), 1))

    def op(self, op_type, *inputs, **attributes):
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def constant(self, values, dtype=np.float16):
        name = f"constant_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def ints(self, *values):
        return self.constant(values, np.int64)

    def weight(self, *shape, times=1):
        values = np.resize(np.roll(self.drawn, self.rng.integers(DRAWN)), shape)
        values = values if times == 1 else values * np.float16(times)
        self.weights.append(self.file.store(f"weight_{len(self.weights)}", values))
        return self.weights[-1].name

    def norm(self, x):
        wide = self.op("Cast", x, to=FLOAT)
        squares = self.op("Pow", wide, self.constant(2, np.float32))
        mean = self.op("ReduceMean", squares, self.ints(-1))
        root = self.op("Sqrt", self.op("Add", mean, self.constant(1e-6, np.float32)))
        normed = self.op("Cast", self.op("Mul", wide, self.op("Reciprocal", root)), to=HALF)
        return self.op("Mul", self.constant(np.ones(self.sizes.width)), normed)

    def heads(self, x, count):
        x = self.op("MatMul", x, self.weight(self.sizes.width, count * HEAD))
        x = self.op("Reshape", x, self.ints(1, TOKENS, count, HEAD))
        return self.op("Transpose", x, perm=[0, 2, 1, 3])

    def rotated(self, x):
        low, high = (
            self.op("Slice", x, self.ints(start), self.ints(start + HEAD // 2), self.ints(3))
            for start in (0, HEAD // 2)
        )
        turned = self.op("Concat", self.op("Neg", high), low, axis=-1)
        return self.op("Add", self.op("Mul", x, self.cos), self.op("Mul", turned, self.sin))

    def repeated(self, x, count):
        x = self.op("Unsqueeze", x, self.ints(2))
        x = self.op("Expand", x, self.ints(1, count // GROUP, GROUP, TOKENS, HEAD))
        return self.op("Reshape", x, self.ints(1, count, TOKENS, HEAD))

    def attention(self, x):
        width, count = self.sizes.width, self.sizes.width // HEAD
        queries = self.rotated(self.heads(x, count))
        keys = self.repeated(self.rotated(self.heads(x, count // GROUP)), count)
        values = self.repeated(self.heads(x, count // GROUP), count)
        keys, scale = self.op("Transpose", keys, perm=[0, 1, 3, 2]), self.constant(HEAD**-0.25)
        scores = self.op("MatMul", self.op("Mul", queries, scale), self.op("Mul", keys, scale))
        shares = self.op("Softmax", self.op("Add", scores, self.mask), axis=-1)
        x = self.op("Transpose", self.op("MatMul", shares, values), perm=[0, 2, 1, 3])
        x = self.op("Reshape", x, self.ints(1, TOKENS, width))
        return self.op("MatMul", x, self.weight(width, width))

    def feed_forward(self, x, *, overflows):
        """With `overflows`, the Mul of the two branches goes beyond FP16, and nothing else does."""
        width, (gain, boost, damping) = self.sizes.width, (4, 4096, 256) if overflows else (1, 1, 1)
        gate = self.op("MatMul", x, self.weight(width, 4 * width, times=gain))
        up = self.op("MatMul", x, self.weight(width, 4 * width, times=boost))
        x = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.op("MatMul", x, self.weight(4 * width, width, times=1 / damping))


def write_decoder(folder, sizes, *, overflows):
    """As model.onnx, its weights and input.npz."""
    folder.mkdir(parents=True)
    d = Decoder(sizes, WeightFile(folder / "model.onnx.data"))
    x = d.op("Gather", d.weight(sizes.vocabulary, sizes.width), "x")
    for layer in range(sizes.layers):
        x = d.op("Add", x, d.attention(d.norm(x)))
        faulty = overflows and layer == sizes.layers * 2 // 3
        x = d.op("Add", x, d.feed_forward(d.norm(x), overflows=faulty))
    logits = d.op("MatMul", d.norm(x), d.weight(sizes.width, sizes.vocabulary))
    graph = helper.make_graph(
        d.nodes,
        "decoder",
        [helper.make_tensor_value_info("x", TensorProto.INT64, [1, TOKENS])],
        [helper.make_tensor_value_info(logits, HALF, [1, TOKENS, sizes.vocabulary])],
        d.weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "input.npz", x=d.rng.integers(sizes.vocabulary, size=(1, TOKENS)))
