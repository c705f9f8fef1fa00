"""BatchedNMS_TRT and BatchedNMSDynamic_TRT: the best boxes of each class, suppressed and merged."""

from __future__ import annotations

from bisect_trt.definitions import selection
from bisect_trt.definitions.operands import given
from bisect_trt.definitions.selection import OUT, Boxes
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import INT32, Tensor, count_to


def define(site: Site) -> list[str]:
    top, rows = site.attribute("topK"), site.attribute("keepTopK")
    threshold, iou = site.attribute("scoreThreshold"), site.attribute("iouThreshold")
    require(isinstance(top, int) and isinstance(rows, int) and 0 < rows <= top)
    require(isinstance(threshold, float) and isinstance(iou, float) and len(site.node.output) <= 4)
    boxes, scores = given(site, 0), given(site, 1)
    anchor_count, classes = scores.size(1), scores.size(2)
    with site.in_float32():
        values = scores.widened().reshape(0, 0, -1)
        passes = values > threshold
        if (background := site.attribute("backgroundLabelId", -1)) >= 0:
            passes = passes & ~count_to(site, classes).equals(background)
        by_class = values.where(passes, OUT).transpose(0, 2, 1).reshape(-1, anchor_count)
        count = selection.at_most(top, anchor_count)
        length = classes * count
        ranked, anchors = (
            each.reshape(-1, length) for each in selection.best(by_class, anchor_count, count)
        )
        labels = (count_to(site, length) // count).op("Expand", anchors.op("Shape"))
        every = boxes.widened().reshape(0, -1, 4)
        corners = selection.boxes_at(every, anchors, labels, every.size(1) // anchor_count)
        kept = selection.suppressed(
            Boxes.between(corners),
            ranked,
            length,
            selection.at_most(rows, length),
            lambda one, others: _overlap(site, one, others) > iou,
            labels.cast(INT32),
        )
        found, order = selection.best(kept, length, rows)
        valid, corners = found > OUT, selection.rows_at(corners, order)
        if site.attribute("clipBoxes", 1):
            corners = corners.op("Max", 0).op("Min", 1)
        results = (
            valid.cast(INT32).reduce("Sum", 1, keep="Dynamic" in site.node.op_type),
            corners.where(valid.unsqueeze(2), 0).cast(boxes.element),
            found.where(valid, 0).cast(boxes.element),
            selection.pick(labels.cast(INT32), order).where(valid, -1).cast(boxes.element),
        )
        return [each.name for each in results]


def _overlap(site: Site, one: Boxes, others: Boxes) -> Tensor:
    """In pixels, a box's sides count both ends, and under Caffe's rule so do the shared part's."""
    if site.attribute("isNormalized", 1):
        return selection.overlap(one, others)
    both = one.shared_with(others)
    if site.attribute("caffeSemantics", 1):
        height, width = both.sides
        # The plugin takes boxes that are apart to share one pixel.
        shared = height.alike(1).where((height < 0) | (width < 0), both.area(1))
    else:
        shared = both.area()
    return shared / (one.area(1) + others.area(1) - shared)
