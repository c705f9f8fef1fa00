"""No input or profile of our own making convicts a model or an engine."""

import dataclasses
import functools
import re

import numpy as np
import pytest

from bisect_trt.core.experiment import Outcome, Span, Status
from bisect_trt.diagnose.reproduce.boundary import boundary
from bisect_trt.fix.repair import repair
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.conform import Slot
from bisect_trt.inputs.generate import random_feeds
from bisect_trt.inputs.interface import covering_profile
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, named, parse, swapping

DECODER = """g (float[1,{},8] x, float[1,{},8] past, float[1,1,{}] mask) => (float[] y) {{
    keys = Concat<axis=1>(past, x)  turned = Transpose<perm=[0,2,1]>(keys)
    scores = MatMul(x, turned)  masked = Add(scores, mask)  weights = Softmax(masked)
    mixed = MatMul(weights, keys)  y = Sin(mixed) }}"""
NAMES = [("seq", "past", "total"), ("s", "p", '"p + 1"'), ("s", "p", '"p + s"'), ("?", "?", "?")]
STEPS = [(6, 0, 6), (1, 6, 7), (1, 7, 8), (1, 8, 9)]
TIE = "mask[2] = x[1] + past[1]"
RNG = np.random.default_rng(0)


def decoder(names=NAMES[0]):
    return parse(DECODER.format(*names))


def shapes(seq, past, total):
    return {"x": (1, seq, 8), "past": (1, past, 8), "mask": (1, 1, total)}


def noise(sizes, **more):
    feeds = {name: RNG.standard_normal(shape, np.float32) for name, shape in sizes.items()}
    return Sample("s", feeds, **more)


def profile(*corners):
    return ({name: Span(tuple(each[name] for each in corners)) for name in corners[0]},)


def steps(model, engine, samples=None):
    samples = samples or [noise(shapes(*step)) for step in STEPS]
    ours = covering_profile(samples)
    return simulate(model, {}, engine, samples=samples, profiles=ours, covering=True)


def covered(findings):
    found = (re.search(r"x:1x(\d+)x8, past:1x(\d+)x8, mask:1x1x(\d+)", c) for c in findings.covers)
    return [tuple(map(int, match.groups())) for match in found]


def refusing(when):
    refusal = Outcome(Status.BUILD_ERROR, stage="build", message="The profile is refused.")
    return TamperedEngine(lambda _, build: when(build.experiment.profiles) and refusal)


BROKEN = profile(shapes(1, 0, 1), shapes(2, 8, 8), shapes(8, 31, 32))


@pytest.mark.parametrize("names", NAMES)
def test_the_covering_profile_keeps_the_tie(names):
    findings = steps(decoder(names), engine := TamperedEngine())
    bounds = [(1, 0, 1), (6, 8, 14), (6, 8, 14)]  # The max with copies, and with distinct rows.
    assert (findings.verdict, covered(findings)) == ("agree", [*STEPS, *bounds])
    (build,) = engine.builds
    assert build.experiment.profiles == profile(shapes(1, 0, 1), *[shapes(6, 8, 14)] * 2)


@pytest.mark.parametrize("names", NAMES)
def test_a_decoder_runs_with_no_input(names):
    dims = [(1, names[0], 8), (1, names[1], 8), (1, 1, names[2].strip('"'))]
    slots = [Slot(n, np.dtype("f"), d) for n, d in zip(("x", "past", "mask"), dims, strict=True)]
    samples = [Sample("random", random_feeds(slots, {}), random=True)]
    findings = simulate(decoder(names), {}, TamperedEngine(), samples=samples)
    assert (findings.verdict, covered(findings)) == ("agree", [(32, 32, 64)])


@pytest.mark.parametrize("first", [noise(shapes(1, 6, 7)), noise(shapes(2, 8, 8), random=True)])
def test_a_bound_that_breaks_the_tie_moves_to_the_nearest_shapes_inside(first):
    findings = simulate(decoder(NAMES[3]), {}, TamperedEngine(), samples=[first], profiles=BROKEN)
    assert findings.verdict == "agree" and TIE in findings.notes[-1]
    assert set(covered(findings)) - {(1, 6, 7)} == {(1, 0, 1), (2, 8, 10), (1, 31, 32), (8, 24, 32)}


def test_a_profile_that_the_engine_refuses_for_its_broken_tie_blames_no_node():
    engine = refusing(lambda profiles: profiles == BROKEN)
    findings = simulate(decoder(), noise(shapes(1, 6, 7)).feeds, engine, profiles=BROKEN)
    assert (findings.verdict, findings.findings) == ("inconclusive", ()) and TIE in findings.summary
    assert findings.next_step.endswith("--max-shapes x:1x8x8,past:1x31x8,mask:1x1x39`")


def test_an_engine_that_refuses_our_profile_is_built_for_each_sample():
    findings = steps(decoder(), refusing(bool))
    assert (findings.verdict, covered(findings)) == ("agree", STEPS)
    assert "our profile" in findings.warnings[0] and "for each shape" in findings.notes[0]


def test_a_model_that_does_not_parse_keeps_one_profile_for_all_its_samples():
    refusal = Outcome(
        Status.PARSE_ERROR, stage="parse", message="no", named_nodes={"weights": "no"}
    )
    findings = steps(decoder(), TamperedEngine(lambda node, _: node.name == "weights" and refusal))
    assert findings.verdict == "fails" and "for each shape" not in " ".join(findings.notes)


def test_a_faulty_decoder_is_still_proven_so():
    findings = steps(decoder(), swapping("weights", "Sigmoid"))
    assert (named(findings), findings.findings[0].proven) == ([["weights"]], True)


def test_the_boundary_of_a_fault_keeps_the_tie():
    class Engine(TamperedEngine):
        def run(self, feeds, experiment):
            outcome = super().run(feeds, experiment)
            wrong = {n: -v for n, v in outcome.tensors.items() if n == "y" and v.shape[1] > 4}
            return dataclasses.replace(outcome, tensors={**outcome.tensors, **wrong})

    findings = simulate(decoder(), noise(shapes(1, 6, 7)).feeds, Engine(), profiles=BROKEN)
    found = findings.findings[0].shapes
    assert named(findings) == [["y"]]
    assert (found.passing, found.failing) == (shapes(4, 13, 17), shapes(5, 13, 18))


def test_the_boundary_passes_over_shapes_that_the_model_cannot_take():
    def is_wrong(at):
        return None if at["x"][0] % 32 else at["x"][0] > 200

    assert boundary({"x": (32,)}, {"x": (512,)}, is_wrong) == ({"x": (192,)}, {"x": (224,)})


def test_a_user_sample_that_breaks_the_tie_is_told_so():
    findings = simulate(decoder(), noise(shapes(2, 6, 7)).feeds, TamperedEngine())
    assert (findings.findings[0].kind, named(findings)) == ("model", [["masked"]])


PAIRS = "g (float[n] x) => (float[] y) <int64[2] size = {-1,7}> { y = Reshape(x, size) }"


def test_only_the_users_own_shapes_convict_a_model():
    def run(sample, **problem):
        return simulate(parse(PAIRS), {}, TamperedEngine(), samples=[sample], **problem)

    asked = run(noise({"x": (9,)}, random=True), shapes={"x": (9,)})
    bound = run(noise({"x": (7,)}), profiles=profile({"x": (7,)}, {"x": (7,)}, {"x": (9,)}))
    assert [asked.findings[0].kind, bound.findings[0].kind] == ["model", "model"]
    assert bound.findings[0].shapes.failing == {"x": (8,)}
    ours = run(noise({"x": (32,)}, random=True))
    assert (ours.findings, ours.verdict == "fails") == ((), False)


def test_values_that_we_repeated_convict_nothing_whatever_the_engine_does():
    model = parse("""g (float[n,4] x, int64[1] row) => (float[] y) {
        picked = Gather(x, row)  y = Sin(picked) }""")
    feeds = {**noise({"x": (6, 4)}).feeds, "row": np.array([4])}
    spans = profile({"x": (1, 4)}, {"x": (6, 4)}, {"x": (8, 4)})
    findings = simulate(model, feeds, TamperedEngine(), profiles=spans)
    assert findings.verdict == "agree" and "at min was dropped" in findings.notes[0]
    assert findings.covers[1] == "sample at max, copies (x:8x4, row:1); x repeated; row left at 4"

    outside = profile(*[{"x": (2, 4)}] * 3)
    findings = simulate(model, feeds, TamperedEngine(), profiles=outside)
    assert findings.verdict == "inconclusive" and "cannot run picked" in findings.summary


def test_a_fix_is_not_failed_on_an_input_that_the_reference_cannot_run(tmp_path):
    model = parse("""g (float[n,4] x, int64[1] row) => (float[] y) {
        picked = Gather(x, row)  y = Softmax(picked) }""")

    def edit(node, build):
        node.op_type = node.op_type.replace("Softmax", "Sigmoid")

    findings = simulate(
        model,
        {**noise({"x": (6, 4)}).feeds, "row": np.array([4])},
        TamperedEngine(edit),
        afterwards=functools.partial(repair, tmp_path / "fixed.onnx"),
        profiles=profile({"x": (1, 4)}, {"x": (6, 4)}, {"x": (8, 4)}),
    )
    assert findings.fix.status == "fixed" and "sample at min" not in findings.fix.covers


@pytest.mark.parametrize(("rows", "reach"), [(5000, "4095"), (100, "99")])
def test_positions_go_on_from_the_past_as_far_as_their_table(rows, reach):
    model = parse(f"""g (float[1,p] past, int64[1,1] at, int64[1,1] ids) => (float[] y)
        <float[{rows}] table = {{{",".join(map(str, range(rows)))}}}> {{
        where = Gather(table, at)  what = Gather(table, ids)  y = Sum(past, where, what) }}""")
    feeds = {**noise({"past": (1, 6)}).feeds, "at": np.array([[6]]), "ids": np.array([[41]])}
    spans = profile({"past": (1, 6)}, {"past": (1, 6)}, {"past": (1, 4095)})
    findings = simulate(model, feeds, TamperedEngine(), profiles=spans)
    assert findings.covers[1].endswith(f"past repeated; at counted, {reach}; ids left at 41")


def test_a_mask_with_an_axis_for_the_queries_follows_in_both_axes():
    model = parse(DECODER.replace("1,1,{}", "1,?,{}").format(*"???"))
    wide = {**shapes(8, 31, 32), "mask": (1, 8, 32)}
    spans = profile(shapes(1, 0, 1), shapes(1, 6, 7), wide)
    findings = simulate(model, noise(shapes(1, 6, 7)).feeds, TamperedEngine(), profiles=spans)
    assert f"needs mask[1] = x[1], {TIE}," in findings.notes[0]
    assert "(x:1x8x8, past:1x24x8, mask:1x8x32)" in findings.covers[-1]


def test_a_failure_on_our_input_behind_a_plugin_blames_no_node():
    def plugin(node, build):
        if node.domain:
            node.op_type, node.domain = "Add", ""

    model = parse(DECODER.replace("Add", "acme.Mask").format(*NAMES[0]))
    model.graph.value_info.add(name="masked").type.tensor_type.elem_type = 1
    assert covered(steps(model, TamperedEngine(plugin))) == STEPS
    feeds = noise(shapes(1, 6, 7)).feeds
    findings = simulate(model, feeds, TamperedEngine(plugin), profiles=BROKEN)
    assert (findings.verdict, findings.findings) == ("inconclusive", ())
    assert "which we made up" in findings.summary
