"""Among many close scores, ties replace some rows. That must excuse no fault, and make none."""

import numpy as np
import pytest

from tests.diagnose.scripted import Scripted, diagnosed, model_of, normal, proven


def detector(picked=60, kept=20):
    """Every score lies within a few roundings of the next."""
    return model_of(
        """g (float[400, 8] x) => (boxes, scores) {
            h = MatMul(x, w)  near = Add(h, one)  s = Squeeze(near, last)
            d = MatMul(x, v)  size = Abs(d)  corners = Add(size, anchors)
            top, i = TopK<axis = 0>(s, k)  best = Slice(i, zero, kept)
            boxes = Gather(corners, best)  scores = Gather(s, best) }""",
        w=normal(8, 1) / 2000 + 1,
        v=(8, 4),
        anchors=50 + 20 * normal(400, 4),
        one=np.float32(1),
        last=[1],
        k=[picked],
        zero=[0],
        kept=[kept],
    )


def image(seed=0, spread=0.004):
    rows = normal(400, 8, seed=seed)
    return {"x": rows - rows.mean(1, keepdims=True) + spread * normal(400, 1, seed=seed)}


@pytest.mark.parametrize("kept", [20, 60])
def test_a_fusion_that_spoils_every_box_is_no_tie(kept):
    engine = Scripted(fused={"corners": lambda corners: 1.05 * corners})
    assert proven(diagnosed(detector(kept=kept), image(), engine)) == ["size", "corners"]


@pytest.mark.parametrize("seed", range(12))
def test_close_scores_accuse_no_healthy_node(seed):
    rng = np.random.default_rng(seed)
    model = detector(kept=int(rng.choice([2, 3, 8, 20, 60])))
    found = diagnosed(model, image(seed, spread=float(rng.choice([0.002, 0.004, 0.02]))))
    assert not any(finding.nodes for finding in found.findings)


@pytest.mark.parametrize("largest", [0, 1])
def test_a_top_k_that_leaves_out_its_best_row_is_named_once(largest):
    """Each row that it gives is then only one rank off, which a tie could explain."""
    model = model_of(
        f"""g (float[200, 1] x) => (y) {{ h = MatMul(x, w)  s = Squeeze(h, last)
            top, i = TopK<axis = 0, largest = {largest}>(s, k)  y = Gather(boxes, i) }}""",
        w=np.ones((1, 1), np.float32),
        boxes=normal(200, 4),
        last=[1],
        k=[40],
    )

    def without_the_best(scores, k):
        picks = np.argsort(-scores if largest else scores, kind="stable")[1 : k[0] + 1]
        return scores[picks], picks

    x = np.linspace(1, 1.1, 200, dtype=np.float32)[:, None]
    found = diagnosed(model, {"x": x}, Scripted(own={"TopK": without_the_best}))
    assert [[node.op_type for node in each.nodes] for each in found.findings] == [["TopK"]]


def padded_detector():
    """Boxes that do not overlap, in a list that zeros fill up to a fixed length."""
    lows = 10 * np.arange(400, dtype=np.float32)[:, None]
    return model_of(
        """g (float[400, 8] x) => (boxes, count) {
            h = MatMul(x, w)  near = Add(h, one)  s = Reshape(near, row)
            d = MatMul(x, v)  size = Abs(d)  corners = Add(size, anchors)
            apart = Unsqueeze(anchors, zero)
            kept = NonMaxSuppression(apart, s, most, half, least)  i = Gather<axis = 1>(kept, two)
            picked = Gather(corners, i)  long = Concat<axis = 0>(picked, zeros)
            boxes = Slice(long, zero, length)  count = Shape(i) }""",
        w=normal(8, 1) / 2000 + 1,
        v=(8, 4),
        anchors=lows % 200 + np.float32([0, 0, 8, 8]) + lows // 200 * np.float32([9, 0, 9, 0]),
        one=np.float32(1),
        row=[1, 1, -1],
        most=[400],
        half=np.float32([0.5]),
        least=np.float32([1.045]),
        two=2,
        zeros=np.zeros((100, 4), np.float32),
        zero=[0],
        length=[100],
    )


@pytest.mark.parametrize("seed", range(6))
def test_ties_in_a_padded_list_and_its_count_are_no_fault(seed):
    assert diagnosed(padded_detector(), image(seed)).verdict == "agree"


def test_padding_does_not_hide_a_fault_in_the_rows_before_it():
    engine = Scripted(fused={"corners": lambda corners: 1.05 * corners})
    assert proven(diagnosed(padded_detector(), image(), engine)) == ["size", "corners"]
