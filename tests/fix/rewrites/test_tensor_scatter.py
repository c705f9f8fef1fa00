from tests.fix.properties import Node, assert_holds, assert_passes_suite, floats, maybe, pick


def draw(rng):
    rank, mode = pick(rng, 3, 4), pick(rng, "linear", "circular")
    axis, shape = int(rng.integers(1, rank)), [2, 5, 5, 5][:rank]
    update = [*shape[:axis], 3, *shape[axis + 1 :]]
    starts = maybe(rng, rng.integers(3 if mode == "linear" else 12, size=2))
    inputs = [floats(rng, *shape), floats(rng, *update), starts]
    return Node("TensorScatter", inputs, {"axis": axis, "mode": mode}, opset=24)


def test_updates_land_in_the_same_slots():
    assert_holds("tensor_scatter", draw, 8)


def test_the_node_suite_passes():
    assert_passes_suite("tensor_scatter", "tensorscatter")
