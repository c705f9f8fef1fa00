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
