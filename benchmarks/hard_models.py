"""Models that each have one step which TensorRT cannot take, or only a plugin can.

The weights are seeded. Each maker gives a model and a function from a seed to an input.
"""

import io
import warnings

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

SOFT_CLIP = """<domain: "plugins", opset_import: ["": 17]>
SoftClip <limit> (x) => (y) {
    limit = Constant <value_float: float = @limit> ()
    one = Constant <value_float = 1.0> ()
    size = Abs(x)
    share = Div(size, limit)
    divisor = Add(one, share)
    y = Div(x, divisor)
}
"""
# From an image to 1,024 boxes, and their scores for five classes.
_DETECTOR = """
    a = Conv<pads=[1,1,1,1]>(x, k1)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, k2)  map = Tanh(c)
    head = Conv(map, k3)  flat = Reshape(head, to_rows)  rows = Transpose<perm=[0,2,1]>(flat)
    centres, sides, logits = Split<axis=2>(rows, columns)
    moved = Add(centres, grid)  grown = Softplus(sides)  half = Mul(grown, four)
    low = Sub(moved, half)  high = Add(moved, half)  boxes = Concat<axis=2>(low, high)
    sharp = Mul(logits, four)  lowered = Sub(sharp, four)  scores = Sigmoid(lowered)
"""
_DETECTOR_WEIGHTS = {
    **{"k1": (32, 8, 3, 3), "k2": (32, 32, 3, 3), "k3": (9, 32, 1, 1)},
    **{"to_rows": np.int64([0, 9, -1]), "columns": np.int64([2, 2, 5])},
    "four": np.float32(4),
    "grid": np.float32(list(np.ndindex(32, 32))),
}
_NMS_OUTPUTS = "int32[1,1] count, float[1,40,4] found, float[1,40] sure, {}[1,40] labels"
_BEFORE = "a = MatMul(x, w1)  b = Tanh(a)  h = MatMul(b, w2)"
_AFTER = "c = MatMul(z, w3)  d = Tanh(c)  y = MatMul(d, w4)"
_LAYERS = {f"w{number}": (64, 64) for number in range(1, 5)}


def _made(shape, outputs, nodes, **weights):
    """A tuple among the weights is the shape of a random one."""
    text = f"g (float[{','.join(map(str, shape))}] x) => ({outputs}) {{ {nodes} }}"
    header = '<ir_version: 8, opset_import: ["": 17, "plugins": 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    rng = np.random.default_rng(0)
    for node in model.graph.node:
        node.name = node.output[0]
    used = {name for node in model.graph.node for name in node.input}
    for name, value in weights.items():
        if isinstance(value, tuple):
            terms = np.prod(value[1:]) if value[2:] else value[0]
            value = np.float32(rng.standard_normal(value) / np.sqrt(terms))
        if name in used or f" {name})" in nodes:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model, lambda seed: {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def _detector(outputs, nodes, **weights):
    return _made((1, 8, 32, 32), outputs, _DETECTOR + nodes, **_DETECTOR_WEIGHTS, **weights)


def _between_layers(nodes, outputs="float[2,24,64] y", **weights):
    return _made((2, 24, 64), outputs, f"{_BEFORE} {nodes} {_AFTER}", **_LAYERS, **weights)


def yolo_nms():
    nodes = """by_class = Transpose<perm=[0,2,1]>(scores)
        picks = NonMaxSuppression(boxes, by_class, most, overlap, least)
        anchors = Gather<axis=1>(picks, two)  all = Concat<axis=2>(boxes, scores)
        table = Squeeze(all, first)  found = Gather(table, anchors)"""
    limits = {"most": np.int64([20]), "overlap": np.float32([0.45]), "least": np.float32([0.6])}
    return _detector("float[n,9] found", nodes, two=np.int64(2), first=np.int64([0]), **limits)


def efficient_nms():
    nodes = """count, found, sure, labels = EfficientNMS_TRT<score_threshold=0.6,
        iou_threshold=0.45, max_output_boxes=40, background_class=-1, score_activation=0,
        box_coding=0>(boxes, scores)"""
    return _detector(_NMS_OUTPUTS.format("int32"), nodes)


def batched_nms():
    nodes = """placed = Unsqueeze(boxes, third)
        count, found, sure, labels = BatchedNMSDynamic_TRT<shareLocation=1, backgroundLabelId=-1,
        numClasses=5, topK=1024, keepTopK=40, scoreThreshold=0.6, iouThreshold=0.45, isNormalized=1,
        clipBoxes=0>(placed, scores)"""
    return _detector(_NMS_OUTPUTS.format("float"), nodes, third=np.int64([2]))


def roi_masks(ratio=2):
    nodes = f"""chosen = Gather<axis=1>(boxes, some)  rois = Squeeze(chosen, first)
        crops = RoiAlign<output_height=7, output_width=7, sampling_ratio={ratio}>(map, rois, image)
        masks = Conv<pads=[1,1,1,1]>(crops, k2)"""
    some, image = np.arange(0, 1024, 64), np.zeros(16, np.int64)
    return _detector("float[16,32,7,7] masks", nodes, some=some, image=image, first=np.int64([0]))


def masked_rows():
    nodes = """gate = ReduceMean<axes=[2], keepdims=0>(h)  mask = Greater(gate, zero)
        hits = NonZero(mask)  places = Transpose(hits)  rows = GatherND(h, places)
        inner = MatMul(rows, w1)  changed = Tanh(inner)  z = ScatterND(h, places, changed)"""
    return _between_layers(nodes, zero=np.float32(0))


def growing_loop(ends_early=True):
    nodes = f"""z = Loop(trips, yes, h) <body = step (int64 i, bool on, float[2,?,64] so_far)
        => (bool again, float[2,?,64] longer) {{
            mean = ReduceMean<axes=[1]>(so_far)  mixed = MatMul(mean, w1)  row = Tanh(mixed)
            longer = Concat<axis=1>(so_far, row)  peak = ReduceMax<keepdims=0>(row)
            again = {"Greater(peak, zero)" if ends_early else "Identity(on)"} }}>"""
    given = {"trips": np.int64(6), "yes": np.bool_(True), "zero": np.float32(0)}
    return _between_layers(nodes, "float[2,length,64] y", **given)


def sequence_loop():
    nodes = """none = SequenceEmpty<dtype=1>()  start = ReduceMean<axes=[1], keepdims=0>(h)
        last, all = Loop(trips, yes, start, none) <body = step
        (int64 i, bool on, float[2,64] state, seq(float[]) made)
        => (bool again, float[2,64] next, seq(float[]) more) {
            row = Gather<axis=1>(h, i)  mixed = MatMul(state, w1)  sum = Add(row, mixed)
            next = Tanh(sum)  more = SequenceInsert(made, next)  again = Identity(on) }>
        z = ConcatFromSequence<axis=1, new_axis=1>(all)"""
    return _between_layers(nodes, trips=np.int64(24), yes=np.bool_(True))


def large_top_k():
    nodes = "all = Reshape(scores, in_one)  best, which = TopK(all, k)"
    return _detector("float[1,5000] best", nodes, in_one=np.int64([1, -1]), k=np.int64([5000]))


def deformable_attention():
    """Two maps of 4 by 5 and 2 by 2 pixels, with two heads and four points."""
    nodes = """value = Reshape(h, heads)  offsets = MatMul(b, to_points)  inside = Sigmoid(offsets)
        points = Reshape(inside, point_shape)  shares = MatMul(b, to_weights)
        weights = Reshape(shares, weight_shape)
        seen = MultiscaleDeformableAttnPlugin_TRT(value, shapes, starts, points, weights)
        z = Reshape(seen, whole)"""
    return _between_layers(
        nodes,
        heads=np.int64([2, 24, 2, 32]),
        to_points=(64, 32),
        to_weights=(64, 16),
        point_shape=np.int64([2, 24, 2, 2, 4, 2]),
        weight_shape=np.int64([2, 24, 2, 2, 4]),
        shapes=np.int32([[4, 5], [2, 2]]),
        starts=np.int32([0, 20]),
        whole=np.int64([2, 24, 64]),
    )


def voice():
    """Predicted durations give the length of a vocoder's input, which has faint noise."""
    nodes = """a = Conv<pads=[1,1]>(x, k1)  b = Tanh(a)  h = Conv<pads=[1,1]>(b, k1)
        raw = Conv(h, k2)  short = Less(raw, nought)  hits = NonZero(short)
        places = Transpose(hits)  picked = GatherND(raw, places)  raised = Tanh(picked)
        logits = ScatterND(raw, places, raised)  paced = Exp(logits)  lengths = Mul(paced, pace)
        frames = Ceil(lengths)
        ends = CumSum(frames, two)  starts = Sub(ends, frames)
        total = ReduceSum<keepdims=0>(frames)
        count = Cast<to=7>(total)  ticks = Range(zero, count, one)  times = Cast<to=1>(ticks)
        from = Transpose<perm=[0,2,1]>(starts)  to = Transpose<perm=[0,2,1]>(ends)
        begun = GreaterOrEqual(times, from)  open = Less(times, to)  during = And(begun, open)
        path = Cast<to=1>(during)  spread = MatMul(h, path)
        noise = RandomNormalLike<scale=0.0001>(spread)  z = Add(spread, noise)
        c = ConvTranspose<strides=[4]>(z, k3)  d = Tanh(c)  y = Conv<pads=[1,1]>(d, k1)"""
    numbers = {name: np.int64(value) for value, name in enumerate(("zero", "one", "two"))}
    kernels = {"k1": (64, 64, 3), "k2": (1, 64, 1), "k3": (64, 64, 4)}
    outputs = "float[1,64,samples] y"
    model, text = _made((1, 64, 12), outputs, nodes, nought=np.float32(0), **kernels, **numbers)
    model.graph.input.append(helper.make_tensor_value_info("pace", onnx.TensorProto.FLOAT, [1]))
    return model, lambda seed: {**text(seed), "pace": np.float32([1.5])}


def soft_clip(version):
    return _between_layers(f'z = plugins.SoftClip<limit=0.5, plugin_version="{version}">(h)')


def from_torchvision(name, **options):
    import torch
    import torchvision

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torchvision.models.get_model(
                name, weights_backbone=None, num_classes=5, **options
            )

        def forward(self, x):
            found = self.net(x)[0]
            return found["boxes"], found["scores"], found["labels"]

    def image(seed):
        return {"x": np.random.default_rng(seed).random((1, 3, 320, 320), np.float32)}

    torch.manual_seed(0)
    net, file = Detector().eval(), io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for norm in net.modules():  # Untrained, they would let the signal die.
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.weight.fill_(0.5)
                norm.bias.fill_(0.5)
                norm.train()
        net(torch.rand(4, 3, 320, 320))
        names = {"input_names": ["x"], "output_names": ["boxes", "scores", "labels"]}
        example = (torch.from_numpy(image(0)["x"]),)
        torch.onnx.export(net.eval(), example, file, dynamo=False, opset_version=17, **names)
    return onnx.load_from_string(file.getvalue()), image
