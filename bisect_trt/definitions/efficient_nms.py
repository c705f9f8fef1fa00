"""EfficientNMS_TRT: one suppression over the best pairs of an anchor and a class in each image."""

from __future__ import annotations

import numpy as np

from bisect_trt.definitions import selection
from bisect_trt.definitions.operands import given
from bisect_trt.definitions.selection import OUT, Boxes
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import INT32, Tensor, concat, count_to, vector

_CANDIDATES = 5000  # The plugin looks at no more. On a Jetson TX1 or TX2 it takes 2,000.


def define(site: Site) -> list[str]:
    rows, iou = site.attribute("max_output_boxes"), site.attribute("iou_threshold")
    require(isinstance(rows, int) and rows > 0 and isinstance(iou, float))
    require(len(site.node.output) <= 4)
    boxes, scores = given(site, 0), given(site, 1)
    anchor_count, classes = scores.size(1), scores.size(2)
    with site.in_float32():
        count = selection.at_most(_CANDIDATES, anchor_count * classes)
        ranked, places = selection.best(_candidates(site, scores), anchor_count * classes, count)
        anchors, labels = places // classes, places % classes
        every = boxes.widened().reshape(0, -1, 4)
        coded = selection.boxes_at(every, anchors, labels, every.size(1) // anchor_count)
        corners = _decoded(site, coded, anchors)
        kept = selection.suppressed(
            Boxes.between(corners),
            ranked,
            count,
            min(rows, count),
            lambda one, others: ~(selection.overlap(one, others) < iou),
            None if site.attribute("class_agnostic", 0) else labels.cast(INT32),
        )
        found, order = selection.best(kept, anchors.alike(count), rows)
        valid = found > OUT
        if site.attribute("score_activation", 0):
            found = found.op("Sigmoid")
        results = (
            valid.cast(INT32).reduce("Sum", 1, keep=True),
            selection.rows_at(corners, order).where(valid.unsqueeze(2), 0).cast(boxes.element),
            found.where(valid, 0).cast(boxes.element),
            selection.pick(labels.cast(INT32), order).where(valid, 0),
        )
        return [each.name for each in results]


def _candidates(site: Site, scores: Tensor) -> Tensor:
    """Images by pairs. A score that equals the threshold counts."""
    threshold = site.attribute("score_threshold")
    require(isinstance(threshold, float))
    if site.attribute("score_activation", 0):
        with np.errstate(all="ignore"):
            threshold = np.log(np.float64(max(threshold, 0)) / np.float64(max(1 - threshold, 0)))
    just_below = np.nextafter(np.float32(threshold), np.float32(OUT))
    values = scores.widened().reshape(0, 0, -1)
    passes = values > float(just_below)
    if (background := site.attribute("background_class", -1)) >= 0:
        passes = passes & ~count_to(site, scores.size(2)).equals(background)
    return values.where(passes, OUT).reshape(0, -1)


def _decoded(site: Site, boxes: Tensor, anchors: Tensor) -> Tensor:
    """As corners. With a third input, the boxes are offsets from those anchors."""
    centred = site.attribute("box_coding", 0) == 1
    if site.optional_input(2):
        shared = given(site, 2).widened()
        priors = shared.op("Expand", vector(site, [anchors.size(0), 1, 1]))
        priors = selection.rows_at(priors, anchors)
        if centred:
            sides = priors.slice(2, 2, 4)
            centres = boxes.slice(2, 0, 2) * sides + priors.slice(2, 0, 2)
            boxes = concat([centres, sides * boxes.slice(2, 2, 4).op("Exp")], 2)
        else:
            boxes = _in_order(boxes) + _in_order(priors)
    return selection.corners_of(boxes) if centred else boxes


def _in_order(corners: Tensor) -> Tensor:
    one, other = corners.slice(2, 0, 2), corners.slice(2, 2, 4)
    return concat([one.op("Min", other), one.op("Max", other)], 2)
