"""A split takes every input that the original takes, and keeps those of a profile on engines."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import Outcome, Span, Status
from bisect_trt.fix.repair import repair
from bisect_trt.fix.split.limits import fits
from bisect_trt.fix.split.proven import Proven
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.evaluation import Fact
from tests.fix.engines import fixed, refusing
from tests.fix.remedies import floats, model_of
from tests.fix.test_split import PICKING, WEIGHTS, chain_of, infer_on_onnxruntime, picking
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, run_on_ort

SQUARE = ({"x": Span(((4, 4), (6, 6), (8, 8)))},)
# Scales the shorter side to 4, so that every square gives one size.
RESIZED = """sides = Shape(x)  short = ReduceMin(sides)  more = Mul(sides, four)
    sizes = Div(more, short)  r = Resize(x, , , sizes)"""


def image(*shape):
    return {"x": floats(np.random.default_rng(0), *shape)}


def with_hardmax(steps):
    """The steps make `r` from `x`, and `y` from `r` and `cut`."""
    return model_of(
        f"g (float[h,w] x) => (float[p,q] y) <int64[1] four = {{4}}> "
        f"{{ {steps}  cut = Hardmax(r) }}"
    )


def refusing_nodes(*names):
    def edit(node, build):
        if node.name in names:
            return Outcome(Status.PARSE_ERROR, stage="parse", named_nodes={node.name: "refused"})
        return None

    return TamperedEngine(edit)


def falls_back(fix, model, feeds):
    """Asserts that the chain is the model. Says whether an engine's stage ran without it."""
    calls, files = [], [Path(stage.path) for stage in fix.stages if stage.on_engine]
    run = chain_of(files[0].parent, {f.name: infer_on_onnxruntime(f, calls) for f in files})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = run(feeds)["y"]
    (expected,) = run_on_ort(model, feeds)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)
    return len(calls) < len(files)


def last_engine(fix):
    return next(stage for stage in reversed(fix.stages) if stage.on_engine)


def test_a_size_that_the_ends_of_a_profile_share_stays_free(tmp_path):
    model = with_hardmax(f"{RESIZED}  y = Add(cut, r)")
    fix = fixed(
        tmp_path / "f.onnx", model, image(6, 6), refusing("Hardmax"), split=True, profiles=SQUARE
    )
    assert not any(falls_back(fix, model, image(*shape)) for shape in ((8, 4), (5, 7), (4, 4)))
    assert falls_back(fix, model, image(3, 30))


def test_the_sides_of_a_square_are_not_tied(tmp_path):
    model = with_hardmax("r = Exp(x)  y = Add(cut, r)")
    fix = fixed(
        tmp_path / "f.onnx", model, image(6, 6), refusing("Hardmax"), split=True, profiles=SQUARE
    )
    for value in onnx.load(last_engine(fix).path).graph.input:
        assert len(set(dimensions(value.type))) == 2
    assert not falls_back(fix, model, image(5, 8))


def test_an_axis_that_the_profile_pins_can_still_change(tmp_path):
    model, profiles = with_hardmax("r = Exp(x)  y = Add(cut, r)"), ({"x": Span(((1, 4),) * 3)},)
    fix = fixed(
        tmp_path / "f.onnx", model, image(1, 4), refusing("Hardmax"), split=True, profiles=profiles
    )
    assert not falls_back(fix, model, image(1, 4)) and falls_back(fix, model, image(2, 4))


def test_sizes_that_do_not_fit_together_get_the_narrower_profile(tmp_path):
    model = model_of(
        f"""g (float[h,w] x) => (float[p,q] y) <int64[1] four = {{4}}> {{ {RESIZED}
        flat = Flatten<axis=0>(r)  cut = Hardmax(flat)  grid = Hardmax(r)  like = Shape(grid)
        back = Reshape(cut, like)  y = Add(back, grid) }}"""
    )
    fix = fixed(
        tmp_path / "f.onnx", model, image(6, 6), refusing("Hardmax"), split=True, profiles=SQUARE
    )
    assert "--maxShapes=grid:4x4,cut:1x16" in last_engine(fix).flags
    assert falls_back(fix, model, image(8, 4))


def test_with_no_profile_an_engine_covers_every_sample(tmp_path):
    model = with_hardmax("r = Exp(x)  y = Add(cut, r)")
    samples = [Sample(str(rows), image(rows, 4)) for rows in (2, 5)]
    fix = fixed(tmp_path / "f.onnx", model, {}, refusing("Hardmax"), split=True, samples=samples)
    assert not any(falls_back(fix, model, image(rows, 4)) for rows in (2, 3, 5))


def test_a_list_from_a_loop_that_ends_early_gets_twice_its_longest_length(tmp_path):
    model = model_of(
        """g (float[1,16] x) => (float[k,128] y) <int64 most = {99}, bool go = {1}> {
        sum = ReduceL1<keepdims=0>(x)  n = Cast<to=7>(sum)  none = SequenceEmpty()
        list = Loop(most, go, none) <body = step (int64 i, bool on, seq(float) so_far)
            => (bool again, seq(float) more) {
            more = SequenceInsert(so_far, x)  again = Less(i, n) }>
        rows = ConcatFromSequence<axis=0>(list)  y = MatMul(rows, w) }""",
        w=WEIGHTS["w"],
    )

    def of_length(rows):
        return {"x": np.full((1, 16), (rows - 0.5) / 16, np.float32)}

    samples = [Sample(str(rows), of_length(rows)) for rows in (3, 7, 4)]
    engine = refusing("ConcatFromSequence", "SequenceEmpty", "Loop")
    fix = fixed(tmp_path / "f.onnx", model, {}, engine, split=True, samples=samples)
    assert {"--minShapes=rows:1x16", "--maxShapes=rows:14x16"} <= set(last_engine(fix).flags)
    assert not falls_back(fix, model, of_length(14)) and falls_back(fix, model, of_length(15))


def test_a_tensor_that_loses_an_axis_goes_to_onnxruntime(tmp_path):
    model = model_of(
        """g (float[12,16] x) => (float[k,128] y) <int64 first = {0}, float zero = {0}> {
        gate = Gather<axis=1>(x, first)  keep = Greater(gate, zero)  where = NonZero(keep)
        places = Squeeze(where)  rows = Gather(x, places)  y = MatMul(rows, w) }""",
        w=WEIGHTS["w"],
    )
    fix = fixed(tmp_path / "f.onnx", model, picking(5), refusing("NonZero"), split=True)
    assert any("fallback" in part for part in fix.parts)
    assert not falls_back(fix, model, picking(9)) and falls_back(fix, model, picking(1))


@pytest.mark.builder
def test_a_stage_in_bf16_falls_back_to_the_original_nodes(command, tmp_path):
    model = model_of(PICKING, **WEIGHTS)
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **picking(5))
    flags = ("--split", "--bf16", "--allow-unverified")
    command("fix", "m.onnx", "--input", "x.npz", "-o", "f.onnx", *flags)
    with pytest.warns(match="was given no engine"):
        run = chain_of(tmp_path, {})
    np.testing.assert_allclose(run(picking(3))["y"], *run_on_ort(model, picking(3)))


def test_a_split_says_which_node_onnxruntime_cannot_run(tmp_path):
    model = model_of("g (double[4] x) => (double[4] y) { r = Exp(x)  y = Erf(r) }", opset=13)

    def afterwards(*given):
        repair(tmp_path / "f.onnx", *given, allow_unverified=False, split=True, nms_rows=None)

    found = simulate(model, {"x": np.ones(4)}, refusing_nodes("y"), afterwards=afterwards)
    assert any("leave y to ONNX Runtime, which cannot run" in each for each in found.warnings)


def test_a_size_is_proven_by_inference_or_by_having_nothing_to_change_it():
    model = model_of(
        """g (float[n,16] x, float[4,4] z, int64[2] told) => (float[3,16] a) {
        a = MatMul(x, v)  sides = Shape(z)  half = Mod(sides, sides)  all = Add(sides, half)
        b = Reshape(z, all)  c = Reshape(z, told) }""",
        v=WEIGHTS["v"],
    )
    facts = {"a": Fact((3, 16), "float32"), **dict.fromkeys("bc", Fact((4, 4), "float32"))}
    proven = Proven(Graph(model, Path()), facts)
    found = {name: [proven.has_one_size(name, axis) for axis in (0, 1)] for name in "abc"}
    assert found == {"a": [False, True], "b": [True, True], "c": [False, False]}


@pytest.mark.parametrize(
    ("labels", "value", "taken"), [("??", 3, True), ("nn", 3, False), ("hw", 9, False)]
)
def test_an_engine_gets_only_equal_axes_of_one_name_and_values_in_range(labels, value, taken):
    limits = {"x": [(label, 1, 8) for label in labels]}, {"size": [(2, 4)]}
    assert fits(limits, {"x": np.zeros((2, 5)), "size": np.array([value])}) == taken
