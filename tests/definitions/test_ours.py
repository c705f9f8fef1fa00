"""Our definitions, against plain loops that follow each plugin's documentation."""

from pathlib import Path

import numpy as np
import pytest

from bisect_trt.definitions import in_standard_onnx
from bisect_trt.graph.index import Graph
from tests.fix.properties import Node, assert_close, floats, on_ort, pick


def defined(node, free=False):
    return in_standard_onnx(Graph(node.model(free), Path())).model


def plugin(op_type, inputs, attributes, rng, outputs=4):
    return Node(op_type, inputs, attributes, (True,) * outputs, pick(rng, 11, 13, 17, 19))


def iou(one, other, own=0, shared=0):
    a, b = (np.sort(box.reshape(2, 2), 0) for box in (one, other))
    sides = np.minimum(a[1], b[1]) - np.maximum(a[0], b[0])
    both = np.prod(sides + shared) if (sides >= 0).all() else shared
    return both / (np.prod(a[1] - a[0] + own) + np.prod(b[1] - b[0] + own) - both)


def greedy(candidates, drops):
    kept = []
    for each in sorted(candidates, key=lambda each: -each[0]):
        if not any(drops(earlier, each) for earlier in kept):
            kept.append(each)
    return kept


def padded(images, rows, no_label):
    scores, labels = np.zeros((len(images), rows)), np.full((len(images), rows), no_label)
    boxes = np.zeros((len(images), rows, 4))
    for image, found in enumerate(images):
        for row, each in enumerate(found[:rows]):
            scores[image, row], labels[image, row], boxes[image, row] = each
    counts = np.int32([[min(len(found), rows)] for found in images])
    return [counts, np.float32(boxes), np.float32(scores), labels]


def draw_efficient(rng):
    images, anchors, classes = pick(rng, 1, 2), pick(rng, 2, 30), pick(rng, 1, 3)
    shape = pick(rng, (4,), (1, 4), (classes, 4))
    inputs = [rng.random((images, anchors, *shape), np.float32)]
    inputs.append(rng.random((images, anchors, classes), np.float32))
    inputs += pick(rng, [], [], [rng.random((pick(rng, 1, images), anchors, 4), np.float32)])
    attributes = {
        "score_threshold": pick(rng, 0.0, 0.6, float(inputs[1][0, 0, 0])),
        "iou_threshold": pick(rng, 0.1, 0.4),
        "max_output_boxes": pick(rng, 3, 40),
        "background_class": pick(rng, -1, 0),
        "score_activation": pick(rng, 0, 1),
        "class_agnostic": pick(rng, 0, 1),
        "box_coding": pick(rng, 0, 1),
    }
    return plugin("EfficientNMS_TRT", inputs, attributes, rng)


def efficient_nms(boxes, scores, anchors=None, **given):
    boxes = boxes.reshape(*scores.shape[:2], -1, 4)
    scores = 1 / (1 + np.exp(-scores)) if given["score_activation"] else scores
    images = [[] for _ in scores]
    for image, anchor, label in np.argwhere(scores >= given["score_threshold"]):
        box = boxes[image, anchor, label % boxes.shape[2]].reshape(2, 2)
        if anchors is not None:
            prior = anchors[image % len(anchors), anchor].reshape(2, 2)
            if given["box_coding"]:
                box = np.stack([box[0] * prior[1] + prior[0], prior[1] * np.exp(box[1])])
            else:
                box = np.sort(box, 0) + np.sort(prior, 0)
        if given["box_coding"]:
            box = np.stack([box[0] - box[1] / 2, box[0] + box[1] / 2])
        if label != given["background_class"]:
            images[image].append((scores[image, anchor, label], label, box.reshape(4)))

    def drops(one, other):
        rivals = given["class_agnostic"] or one[1] == other[1]
        return rivals and iou(one[2], other[2]) >= given["iou_threshold"]

    *results, labels = padded([greedy(i, drops) for i in images], given["max_output_boxes"], 0)
    return [*results, np.int32(labels)]


@pytest.mark.parametrize("seed", range(16))
def test_efficient_nms_in_every_form(seed):
    node = draw_efficient(np.random.default_rng(seed))
    expected = efficient_nms(*node.inputs, **node.attributes)
    assert_close(on_ort(defined(node, free=seed % 2), node.feeds), expected, 1e-5, seed)


def test_efficient_nms_looks_at_its_best_5000_scores_only():
    boxes = np.tile(np.float32([0, 0, 1, 1]), (1, 5002, 1))
    boxes[0, 4999:] += np.float32([[2], [4], [6]])
    scores = np.linspace(1, 0.5, 5002, dtype=np.float32).reshape(1, -1, 1)
    given = {"score_threshold": 0.1, "iou_threshold": 0.5, "max_output_boxes": 4}
    node = Node("EfficientNMS_TRT", [boxes, scores], given, (True,) * 4)
    count, found, *_ = on_ort(defined(node), node.feeds)
    assert count == 2 and found[0, :, 0].tolist() == [0, 2, 0, 0]


def draw_batched(rng):
    images, anchors, classes = pick(rng, 1, 2), pick(rng, 2, 30), pick(rng, 1, 3)
    normalised, per_anchor = pick(rng, 0, 1), pick(rng, 1, classes)
    boxes = rng.random((images, anchors, per_anchor, 4), np.float32) * (1.2 if normalised else 9)
    attributes = {
        "shareLocation": int(per_anchor == 1),
        "backgroundLabelId": pick(rng, -1, 0),
        "numClasses": classes,
        "topK": pick(rng, 8, 50),
        "keepTopK": pick(rng, 3, 8),
        "scoreThreshold": pick(rng, 0.0, 0.6),
        "iouThreshold": pick(rng, 0.1, 0.3),
        "isNormalized": normalised,
        "clipBoxes": pick(rng, 0, 1),
        "caffeSemantics": pick(rng, 0, 1),
    }
    name = pick(rng, "BatchedNMS_TRT", "BatchedNMSDynamic_TRT")
    return plugin(
        name, [boxes, rng.random((images, anchors, classes), np.float32)], attributes, rng
    )


def batched_nms(boxes, scores, **given):
    own = 1 - given["isNormalized"]

    def drops(one, other):
        return iou(one[2], other[2], own, own * given["caffeSemantics"]) > given["iouThreshold"]

    images = []
    for places, values in zip(boxes, scores, strict=True):
        found = []
        for label in set(range(values.shape[1])) - {given["backgroundLabelId"]}:
            best = np.argsort(-values[:, label])[: given["topK"]]
            each = [(values[a, label], label, places[a, label % places.shape[1]]) for a in best]
            found += greedy([c for c in each if c[0] > given["scoreThreshold"]], drops)
        images.append(sorted(found, key=lambda each: -each[0]))
    counts, corners, kept, labels = padded(images, given["keepTopK"], -1)
    return [counts, corners.clip(0, 1) if given["clipBoxes"] else corners, kept, np.float32(labels)]


@pytest.mark.parametrize("seed", range(16))
def test_batched_nms_in_every_form(seed):
    node = draw_batched(np.random.default_rng(seed))
    expected = batched_nms(*node.inputs, **node.attributes)
    if "Dynamic" not in node.op_type:
        expected[0] = expected[0][:, 0]
    assert_close(on_ort(defined(node, free=seed % 2), node.feeds), expected, 1e-5, seed)


def draw_attention(rng):
    shapes = rng.integers(1, 5, (pick(rng, 1, 3), 2)).astype(pick(rng, np.int32, np.int64))
    sizes = shapes.prod(1, dtype=shapes.dtype)
    points = (2, 3, 2, len(shapes), 2)
    inputs = [
        floats(rng, 2, sizes.sum(), 2, 3),
        shapes,
        sizes.cumsum(dtype=shapes.dtype) - sizes,
        floats(rng, *points, 2) / 2 + 0.5,
        floats(rng, *points),
    ]
    return plugin("MultiscaleDeformableAttnPlugin_TRT", inputs, {}, rng, 1)


@pytest.mark.parametrize("seed", range(4))
def test_deformable_attention_is_a_weighted_sum_of_grid_samples(seed):
    node = draw_attention(np.random.default_rng(seed))
    value, shapes, starts, points, weights = node.inputs
    expected = np.zeros((2, 3, 2, 3), np.float32)
    for level, head in np.ndindex(len(shapes), 2):
        pixels = value[:, starts[level] : starts[level] + shapes[level].prod(), head]
        image = pixels.transpose(0, 2, 1).reshape(2, 3, *shapes[level])
        sampler = Node("GridSample", [image, 2 * points[:, :, head, level] - 1])
        (samples,) = on_ort(sampler.model(), sampler.feeds)
        expected[:, :, head] += np.einsum("ncqp,nqp->nqc", samples, weights[:, :, head, level])
    assert_close(on_ort(defined(node, free=seed % 2), node.feeds), [expected], 1e-5, seed)
