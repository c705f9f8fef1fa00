"""Runs a written model or chain as a user would, and compares it. It uses nothing of bisect-trt.

Engines are built and run by Polygraphy. Right results come from ONNX Runtime, and for a plugin from
torchvision's NMS, PyTorch's grid_sample or NumPy.
"""

import os
import runpy
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

TOLERANCE = 0.02  # Relative. TensorRT-RTX's products have 10 bits.
THREADS = 4


def on_ort(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, THREADS
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def on_tensorrt(path, flags):
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    from polygraphy.backend import trt
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    bounds = {}
    for flag in (flag for flag in flags if "Shapes=" in flag):
        for entry in flag.partition("=")[2].split(","):
            name, _, shape = entry.rpartition(":")
            bounds.setdefault(name.strip("'"), []).append(tuple(map(int, shape.split("x"))))
    profile = trt.Profile()
    for name, shapes in bounds.items():
        profile.add(name, *shapes)
    config = trt.CreateConfig(tf32=True, profiles=[profile])
    runner = trt.TrtRunner(trt.engine_from_network(trt.NetworkFromOnnxPath(str(path)), config))
    runner.activate()
    return lambda feeds: {name: np.array(value) for name, value in runner.infer(feeds).items()}


def original(model):
    """Runs the model on ONNX Runtime, but for its one plugin."""
    position = next((i for i, n in enumerate(model.graph.node) if n.op_type in _PLUGINS), None)
    if position is None:
        return on_ort(model)
    graph, node = model.graph, model.graph.node[position]
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    untyped = [onnx.ValueInfoProto(name=name) for name in node.input]

    def part(nodes, inputs, outputs):
        cut = helper.make_graph(nodes, "part", inputs, outputs, graph.initializer)
        return on_ort(helper.make_model(cut, ir_version=8, opset_imports=model.opset_import))

    before, after = part(graph.node[:position], graph.input, untyped), None
    if later := graph.node[position + 1 :]:
        result = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
        after = part(later, [result], graph.output)

    def run(feeds):
        results = _PLUGINS[node.op_type](*before(feeds).values(), **given)
        values = dict(zip(node.output, results, strict=True))
        return after(values) if after else values

    return run


def _nms(boxes, scores, least, overlap, rows, no_label):
    import torch
    from torchvision.ops import batched_nms

    anchors, labels = np.nonzero(scores[0] > least)
    corners, sure = boxes.reshape(-1, 4)[anchors], scores[0, anchors, labels]
    kept = batched_nms(*map(torch.from_numpy, (corners, sure, labels)), overlap).numpy()[:rows]
    found = [np.zeros((1, rows, 4)), np.zeros((1, rows)), np.full((1, rows), no_label)]
    for padded, values in zip(found, (corners, sure, labels), strict=True):
        padded[0, : len(kept)] = values[kept]
    return [np.array([[len(kept)]]), *found]


def _efficient_nms(boxes, scores, score_threshold, iou_threshold, max_output_boxes, **_):
    return _nms(boxes, scores, score_threshold, iou_threshold, max_output_boxes, 0)


def _batched_nms(boxes, scores, **given):
    return _nms(
        boxes, scores, given["scoreThreshold"], given["iouThreshold"], given["keepTopK"], -1
    )


def _deformable_attention(value, shapes, starts, points, weights):
    import torch

    images, _, heads, channels = value.shape
    total = 0
    for level, (start, (height, width)) in enumerate(zip(starts, shapes.tolist(), strict=True)):
        maps = value[:, start : start + height * width].transpose(0, 2, 3, 1)
        grid = 2 * points[:, :, :, level].swapaxes(1, 2) - 1
        samples = torch.nn.functional.grid_sample(
            torch.from_numpy(maps.reshape(-1, channels, height, width)),
            torch.from_numpy(grid.reshape(-1, *grid.shape[2:])),
            align_corners=False,
        ).unflatten(0, (images, heads))
        total += np.einsum("nhcqp,nqhp->nqhc", samples.numpy(), weights[:, :, :, level])
    return [total]


_PLUGINS = {
    "EfficientNMS_TRT": _efficient_nms,
    "BatchedNMSDynamic_TRT": _batched_nms,
    "MultiscaleDeformableAttnPlugin_TRT": _deformable_attention,
    "SoftClip": lambda x, limit, **_: [x / (1 + np.abs(x) / np.float32(limit))],
}


def written(fix, on_gpu, errors):
    """What runs the fix. With `errors`, each engine's distance from ONNX Runtime is added to it."""

    def engine(path, flags):
        plain = on_ort(path)
        infer = on_tensorrt(path, flags) if on_gpu else plain

        def run(feeds):
            results = infer(feeds)
            if errors.wanted:
                right = plain(feeds)
                errors.append(max(distance(results[name], right[name]) for name in right))
            return results

        return run

    if not fix.get("stages"):
        return engine(fix["path"], fix["flags"])
    stages = (stage for stage in fix["stages"] if stage["on_engine"])
    engines = {Path(stage["path"]).name: engine(stage["path"], stage["flags"]) for stage in stages}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return runpy.run_path(fix["parts"][-1])["chain"](engines)


class Errors(list):
    wanted = True


def distance(actual, expected):
    if actual.shape != expected.shape:
        return np.inf
    apart = np.linalg.norm(actual.astype(np.float64) - expected)
    return float(apart / (np.linalg.norm(expected) or 1))


def share_found(actual, expected):
    """Of the expected rows, in any order: a near tie can swap two boxes, or replace one."""
    one, other = (np.float64(each).reshape(-1, each.shape[-1]) for each in (expected, actual))
    if not len(one) or not len(other):
        return float(len(one) == len(other))
    nearest = np.linalg.norm(one[:, None] - other, axis=2).min(1)
    return float(np.mean(nearest <= TOLERANCE * np.linalg.norm(one, axis=1)))


def milliseconds(run, feeds, seconds=0.5):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
