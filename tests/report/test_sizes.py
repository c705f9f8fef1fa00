import numpy as np
import pytest
from onnx import TensorProto, helper

from bisect_trt.core.experiment import Span
from bisect_trt.diagnose.explain.describe import family
from bisect_trt.diagnose.explain.finding import shape_result
from bisect_trt.diagnose.explain.sizes import show_sizes
from bisect_trt.diagnose.fault import ShapeDependence
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, parse

CACHE = [f"past.{layer}.{kind}" for layer in range(12) for kind in ("key", "value")]


def declared(dims):
    return {n: helper.make_tensor_value_info(n, TensorProto.FLOAT, d) for n, d in dims.items()}


def decoder(batch, seq, past, total):
    cache = dict.fromkeys(CACHE, (batch, 2, past, 8))
    return {"ids": (batch, seq), "mask": (batch, total), **cache, "heat": (1,)}


@pytest.mark.parametrize(
    ("names", "told"),
    [
        (("seq", "past", "total"), "seq=6, total=18, past=12"),
        (("seq", "past", "past + seq"), "seq=6, past=12"),
        (("seq", "past", "(2*past)//2 + seq"), "seq=6, past=12"),
        (("seq", "past", "past + 1"), "seq=6, past=12, mask:1x18"),
        (("seq", None, "past + seq"), "seq=6, 'past + seq'=18, past.*:1x2x12x8"),
        (("s0", "unk__3", "s0 + s1"), "ids:1x6, mask:1x18, past.*:1x2x12x8"),
        (("n", "n", "total"), "total=18, ids:1x6, past.*:1x2x12x8"),
        (("seq", "past", "seq//0"), "seq=6, 'seq//0'=18, past=12"),
        (("seq", "past", "9**9**9**9"), "seq=6, '9**9**9**9'=18, past=12"),
        (("seq", "past", "exit()"), "seq=6, 'exit()'=18, past=12"),
        (("seq", "past", "a=1, \x1b[2J"), "seq=6, 'a=1, \\x1b[2J'=18, past=12"),
        (("seq", "past", "(" * 5000), "seq=6, past=12, mask:1x18"),
    ],
    ids=range(12),
)
def test_sizes_go_by_the_models_names_and_else_by_shape(names, told):
    inputs = declared(decoder("batch", *names))
    assert show_sizes(inputs, decoder(1, 6, 12, 18)) == f"batch=1, {told}"


def test_fixed_shapes_are_told_only_if_nothing_else_is():
    shapes = decoder(1, 6, 12, 18)
    assert show_sizes(declared(shapes), shapes) == "ids:1x6, mask:1x18, past.*:1x2x12x8, heat:1"
    assert show_sizes(declared({"x": ("x_0", 3), "y": (2,)}), {"x": (5, 3), "y": (2,)}) == "x:5x3"


def test_a_pattern_never_stands_for_a_name_that_is_not_meant():
    assert family(CACHE[::2], CACHE) == ["past.*.key"]
    assert family(CACHE[:6], CACHE) == CACHE[:6:2] + CACHE[1:6:2]


@pytest.mark.parametrize(
    ("first", "wrong", "said"),
    [
        (
            "batch",
            (1, 6, 13, 19),
            "At batch=1, seq=6, it is right up to past=12 and wrong from past=13.",
        ),
        ("batch", (2, 6, 12, 18), "Right up to batch 1, wrong from 2."),
        (
            "beams",
            (2, 6, 12, 18),
            "At seq=6, past=12, it is right up to beams=1 and wrong from beams=2.",
        ),
    ],
)
def test_a_boundary_names_the_size_that_moves(first, wrong, said):
    inputs = declared(decoder(first, "seq", "past", "past + seq"))
    found = ShapeDependence(
        decoder(*wrong), decoder(1, 6, 12, 18), None, True, (), 1, False, inputs
    )
    assert shape_result(found).summary == said


def test_headlines_and_notes_use_the_names():
    model = parse("""g (float[rows,4] x, int64[1] row) => (float[] y) {
        picked = Gather(x, row)  y = Sin(picked) }""")
    feeds = {"x": np.ones((6, 4), np.float32), "row": np.array([4])}
    spans = ({"x": Span(((1, 4), (6, 4), (6, 4)))},)
    assert "picked at rows=1: " in simulate(model, feeds, TamperedEngine(), profiles=spans).notes[0]
    short = simulate(model, {**feeds, "x": feeds["x"][:2]}, TamperedEngine())
    assert "picked cannot run at rows=2 in any engine" in short.summary
