"""Seeded chains of a dozen ordinary image operators, among which real engine faults are common."""

import numpy as np

from fixtures.builder import Builder

_LARGEST_SIDE = 40


def chain(seed):
    """A model, and an input for it."""
    b = Builder(seed)
    rng = b.rng
    shape = [int(rng.choice(sizes)) for sizes in ((1, 2, 4, 8), (4, 8), (7, 8, 15), (7, 8, 16))]
    x, value = b.input("x", shape), b.random(*shape).astype(np.float32)
    steps, weights = zip(*STEPS.items(), strict=True)
    while len(b.nodes) < 12:
        step = steps[rng.choice(len(steps), p=np.array(weights) / sum(weights))]
        x, shape = step(b, x, list(shape))
    return b.model(x), value


def convolve(b, x, shape):
    kernel = int(b.rng.choice([1, 3]))
    pads = [kernel // 2] * 4
    pads[b.rng.integers(4)] += int(b.rng.integers(2))
    weight = b.random(8, shape[1], kernel, kernel, scale=1 / (kernel * shape[1] ** 0.5))
    bias = [b.random(8)] * int(b.rng.integers(2))
    sides = [shape[2 + i] + pads[i] + pads[i + 2] - kernel + 1 for i in range(2)]
    return b.op("Conv", x, weight, *bias, pads=pads), [shape[0], 8, *sides]


def deconvolve(b, x, shape):
    if max(shape[2:]) * 2 > _LARGEST_SIDE:
        return pool(b, x, shape)
    weight = b.random(shape[1], 8, 2, 2, scale=shape[1] ** -0.5)
    result = b.op("ConvTranspose", x, weight, b.random(8), strides=[2, 2])
    return result, [shape[0], 8, 2 * shape[2], 2 * shape[3]]


def pad(b, x, shape):
    top, left, bottom, right = (int(n) for n in b.rng.random(4) < 0.3)
    result = b.op("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
    return result, [*shape[:2], shape[2] + top + bottom, shape[3] + left + right]


def pool(b, x, shape):
    if min(shape[2:]) < 4:
        return activate(b, x, shape)
    op_type = str(b.rng.choice(["MaxPool", "AveragePool"]))
    result = b.op(op_type, x, kernel_shape=[2, 2], strides=[2, 2])
    return result, [*shape[:2], shape[2] // 2, shape[3] // 2]


def activate(b, x, shape):
    return b.op(str(b.rng.choice(["Relu", "Relu", "LeakyRelu", "Tanh", "Abs", "Neg"])), x), shape


def with_constant(b, x, shape):
    sizes = [size if b.rng.random() < 0.3 else 1 for size in shape][b.rng.integers(4) :]
    operands = [x, b.random(*sizes)][:: int(b.rng.choice([1, -1]))]
    return b.op(str(b.rng.choice(["Add", "Mul", "Mul", "Sub", "Min", "Max"])), *operands), shape


def softmax(b, x, shape):
    axis = int(b.rng.integers(4))
    if shape[axis] == 1:
        return activate(b, x, shape)
    return b.op(str(b.rng.choice(["Softmax", "LogSoftmax"])), x, axis=axis), shape


def reduce(b, x, shape):
    axis = int(b.rng.integers(4))
    result = b.op(
        str(b.rng.choice(["ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2"])), x, [axis]
    )
    if axis < 2 or b.rng.random() < 0.5:
        return b.op("Add", x, result), shape
    shape[axis] = 1
    return result, shape


def transpose(b, x, shape):
    return b.op("Transpose", x, perm=[0, 1, 3, 2]), [*shape[:2], shape[3], shape[2]]


def crop(b, x, shape):
    axis, step = int(b.rng.integers(2, 4)), int(b.rng.integers(1, 3))
    if shape[axis] < 4:
        return activate(b, x, shape)
    result = b.op("Slice", x, [1], [shape[axis]], [axis], [step])
    shape[axis] = len(range(1, shape[axis], step))
    return result, shape


def join(b, x, shape):
    axis = int(b.rng.integers(1, 4))
    if shape[axis] > 16:
        return activate(b, x, shape)
    other, _ = activate(b, x, shape)
    shape[axis] *= 2
    return b.op("Concat", x, other, axis=axis), shape


def normalise(b, x, shape):
    if shape[3] < 4:
        return activate(b, x, shape)
    if b.rng.random() < 0.8:
        gain, bias = 1 + b.random(shape[3], scale=0.2), b.random(shape[3])
        return b.op("LayerNormalization", x, gain, bias, epsilon=0.1), shape
    gain, bias, groups = (
        1 + b.random(shape[1], scale=0.2),
        b.random(shape[1]),
        int(b.rng.choice([1, 2, 4])),
    )
    return b.op("GroupNormalization", x, gain, bias, num_groups=groups, epsilon=0.1), shape


STEPS = {
    convolve: 3,
    deconvolve: 3,
    pad: 3,
    pool: 1,
    activate: 3,
    with_constant: 4,
    softmax: 1.5,
    reduce: 1.5,
    transpose: 1,
    crop: 1,
    join: 1,
    normalise: 1,
}
