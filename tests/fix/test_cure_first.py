"""One bug in many like blocks: one finding, one remedy in all of them, and a model in time."""

import dataclasses
import functools

import numpy as np
import onnx
import onnxruntime
import pytest

from bisect_trt.engines.budget import Budget
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.places import like_groups
from bisect_trt.fix.repair import repair
from bisect_trt.graph.index import Graph
from tests.diagnose.scripted import Scripted, model_of, normal
from tests.simulation.harness import simulate

WIDTHS = (8, 8, 12, 12, 16, 16)


def blocks(widths=WIDTHS, plain_from=None):
    """Each has two branches that meet. From `plain_from` on, an Abs follows the Relu."""
    lines, weights, last, before = [], {}, "x", widths[0]
    for n, width in enumerate(widths):
        relu = f"r{n} = Relu(a{n})"
        if plain_from is not None and n >= plain_from:
            relu = f"p{n} = Relu(a{n})  r{n} = Abs(p{n})"
        lines += [
            f"a{n} = MatMul({last}, u{n})  {relu}  s{n} = Softsign(r{n})",
            f"t{n} = Sin(s{n})  b{n} = MatMul({last}, v{n})  y{n} = Add(t{n}, b{n})",
        ]
        weights |= {f"u{n}": (before, width), f"v{n}": (before, width)}
        last, before = f"y{n}", width
    text = f"g (float[4, {widths[0]}] x) => (float[4, {before}] {last}) {{ {' '.join(lines)} }}"
    return model_of(text, **weights)


class Fusing:
    """Spoils a node of type `second` that reads a `first` directly, unless that is an output.

    It sees through the operators in `folds`. Given `every`, it spoils only every so many runs.
    """

    name = "fusing"

    def __init__(self, first, second, folds=(), every=1, size=0.5):
        self.pair, self.folds, self.every, self.size = (first, second), folds, every, size

    def build(self, model):
        makers = {name: node for node in model.graph.node for name in node.output}
        outputs = {value.name for value in model.graph.output}

        def source(name):
            while name in makers and name not in outputs and makers[name].op_type in self.folds:
                name = makers[name].input[0]
            return makers[name].op_type if name in makers and name not in outputs else ""

        wrong = [
            node.name
            for node in model.graph.node
            if node.op_type == self.pair[1] and self.pair[0] in map(source, node.input)
        ]
        spoil = dict.fromkeys(wrong, lambda value: value * (1 + self.size))
        right, spoilt, runs = Scripted().build(model), Scripted(spoil).build(model), [0]

        def run(feeds):
            runs[0] += 1
            return (spoilt if runs[0] % self.every == 0 else right)(feeds)

        return run


def diagnosed(model, engine, path=None, **given):
    engine = CustomEngine(engine)
    engine.info = dataclasses.replace(engine.info, repeat_seconds=0.0)
    afterwards = path and functools.partial(repair, path)
    feeds = {"x": normal(4, 8)}
    return simulate(model, feeds, engine, afterwards=afterwards, to_cure=bool(path), **given)


def test_places_of_any_size_are_one_finding_after_one_search():
    found = diagnosed(blocks(), Fusing("Softsign", "Sin"))
    (finding,) = found.findings
    assert finding.proven and sorted(finding.places) == [(f"s{n}", f"t{n}") for n in range(6)]
    assert sorted(finding.hidden_by) == [f"s{n}" for n in range(6)]
    steps = [build.step for build in found.experiments]
    assert "locate" not in steps[steps.index("prove") :]


def test_a_nan_in_every_block_is_one_finding():
    (finding,) = diagnosed(blocks(), Fusing("Softsign", "Sin", size=np.nan)).findings
    assert finding.proven and len(finding.places) == 6


def test_one_barrier_is_chosen_on_the_cut_and_put_in_every_place(tmp_path):
    found = diagnosed(blocks(), Fusing("Softsign", "Sin", folds=["Neg"]), tmp_path / "f.onnx")
    (change,) = found.fix.changes
    assert change.startswith("put two reversals after s0, s1, s2 and 3 more")
    assert [attempt.result for attempt in found.fix.attempts] == ["works"]


class FusingThree(Fusing):
    """The bug needs a Relu above the pair too, with or without an Abs, so that its cuts differ."""

    def build(self, model):
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        after_relu = set()
        for node in copy.graph.node:
            if node.op_type == "Relu" or (node.op_type == "Abs" and node.input[0] in after_relu):
                after_relu.add(node.output[0])
            if node.op_type == "Softsign" and node.input[0] not in after_relu:
                copy.graph.output.add(name=node.output[0])
        run, count = super().build(copy), len(model.graph.output)
        return lambda feeds: run(feeds)[:count]


def test_a_remedy_that_helps_is_widened_with_no_second_search(tmp_path):
    found = diagnosed(blocks(plain_from=3), FusingThree("Softsign", "Sin"), tmp_path / "f.onnx")
    assert len(found.fix.attempts) > 1 and "and 3 more" in found.fix.changes[0]
    steps = [build.step for build in found.experiments]
    assert "locate" not in steps[steps.index("try remedies") :]


def test_cuts_that_differ_but_share_their_cure_are_one_finding():
    (finding,) = diagnosed(blocks(plain_from=3), FusingThree("Softsign", "Sin")).findings
    assert len(finding.places) == 6


def test_a_race_is_cured_wherever_branches_meet_with_no_proof(tmp_path):
    found = diagnosed(blocks((8,) * 12), Fusing("Sin", "Add", every=3), tmp_path / "f.onnx")
    assert found.fix.status == "fixed" and "Gather" in found.fix.changes[0]
    assert not {"shrink", "prove"} & {build.step for build in found.experiments}
    makers = {node.output[0]: node.op_type for node in onnx.load(tmp_path / "f.onnx").graph.node}
    assert {makers[f"t{n}"] for n in range(12)} == {"Gather"}


def gated_blocks():
    """In each, `t` and `b` meet and have no other reader. The shortcut `y` is read twice."""
    lines, weights, last = [], {}, "x"
    for n in range(12):
        lines += [
            f"a{n} = MatMul({last}, u{n})  t{n} = Sin(a{n})  b{n} = MatMul({last}, v{n})",
            f"y{n} = Add(t{n}, b{n})  g{n} = Sigmoid(y{n})  z{n} = Mul(y{n}, g{n})",
        ]
        weights |= {f"u{n}": (8, 8), f"v{n}": (8, 8)}
        last = f"z{n}"
    text = f"g (float[4, 8] x) => (float[4, 8] {last}) {{ {' '.join(lines)} }}"
    return model_of(text, **weights)


@pytest.mark.parametrize(("pair", "ends"), [(("Sin", "Add"), "tb"), (("Sigmoid", "Mul"), "g")])
def test_a_shortcut_gets_a_barrier_only_if_the_race_needs_it(tmp_path, pair, ends):
    diagnosed(gated_blocks(), Fusing(*pair, every=3), tmp_path / "f.onnx")
    nodes = onnx.load(tmp_path / "f.onnx").graph.node
    gathered = {node.output[0] for node in nodes if node.op_type == "Gather"}
    assert gathered >= {f"{end}{n}" for end in ends for n in range(12)}
    assert ("g5" in gathered) == (ends == "g")


def test_both_ends_of_like_meetings_keep_or_lose_their_barriers_together(tmp_path):
    groups = like_groups(Graph(gated_blocks(), tmp_path), ["t0", "b0", "y0", "g0", "t1", "b1"])
    assert groups == [["y0", "g0"], ["t0", "b0", "t1", "b1"]]


def test_a_race_that_a_barrier_only_makes_smaller_is_not_cured(tmp_path):
    class Shrinking(Fusing):
        def build(self, model):
            gathers = any(node.op_type == "Gather" for node in model.graph.node)
            return Fusing("Sin", "Add", ["Gather"], 3, 1e-5 if gathers else 0.5).build(model)

    found = diagnosed(blocks((8,) * 12), Shrinking("", ""), tmp_path / "f.onnx")
    assert "differs from run to run" in found.fix.attempts[0].result
    assert "two reversals" in found.fix.changes[0]


@pytest.mark.parametrize("limited", [False, True])
def test_extra_outputs_are_written_if_nothing_better_is_found_in_time(tmp_path, limited):
    budget = Budget()

    class Stubborn(Fusing):
        def build(self, model):
            names = [value.name for value in model.graph.output]
            if limited and names == ["y5", *(f"s{n}" for n in range(6))]:
                budget.max_builds = budget.builds + 1  # The stretches may follow.
            if any(node.op_type in ("If", "Div") for node in model.graph.node):
                raise RuntimeError("not supported")
            return super().build(model)

    engine = Stubborn("Softsign", "Sin", folds=["Neg", "Slice", "Gather"])
    found = diagnosed(blocks(), engine, tmp_path / "f.onnx", budget=budget)
    assert found.fix.status == "fixed" and "to the model's outputs" in found.fix.changes[0]
    assert len(onnx.load(tmp_path / "f.onnx").graph.output) == 7
    assert (found.fix.attempts[-1].result == "works") == limited


def test_a_mark_between_two_quantise_pairs_is_named_as_hiding_a_real_fault():
    """ONNX Runtime merges the pairs, and so loses the coarse one's rounding."""
    model = model_of(
        """g (float[4, 8] x) => (float[4, 8] y) { a = Tanh(x)
            q = QuantizeLinear(a, coarse, zero)  between = DequantizeLinear(q, coarse, zero)
            r = QuantizeLinear(between, fine, zero)  b = DequantizeLinear(r, fine, zero)
            y = Sin(b) }""",
        coarse=np.float32(0.5),
        fine=np.float32(0.01),
        zero=np.int8(0),
    )

    class Optimising:
        name = "optimising"

        def build(self, model):
            session = onnxruntime.InferenceSession(model.SerializeToString())
            return lambda feeds: session.run(None, feeds)

    (finding,) = diagnosed(model, Optimising()).findings
    assert finding.hidden_by == ("between",)


def test_a_budget_that_ends_the_diagnosis_does_not_mean_that_no_remedy_works(tmp_path):
    feeds, engine = {"x": normal(4, 8)}, CustomEngine(Fusing("Softsign", "Sin"))
    fix = functools.partial(repair, tmp_path / "f.onnx")
    with pytest.raises(InconclusiveError, match="budget of 2 builds"):
        simulate(blocks(), feeds, engine, budget=Budget(2), afterwards=fix)


def test_places_behind_a_gate_are_cured_too(tmp_path):
    model = model_of(
        """g (float[4, 8] x) => (float[4, 8] y) { g = ReduceMean(x)  on = Greater(g, limit)
            a = MatMul(x, u)  s0 = Softsign(a)  t0 = Sin(s0)
            b = MatMul(x, v)  s1 = Softsign(b)  t1 = Sin(s1)  y = Where(on, t0, t1) }""",
        u=(8, 8),
        v=(8, 8),
        limit=np.float32(5),
    )
    engine = Fusing("Softsign", "Sin")
    assert "s1 and s0" in diagnosed(model, engine, tmp_path / "f.onnx").fix.changes[0]


def test_a_like_place_that_is_wrong_only_when_cut_out_is_not_named():
    class AtOutputs:
        name = "wrong at outputs"

        def build(self, model):
            outputs = {value.name for value in model.graph.output}
            sines = [n.name for n in model.graph.node if n.op_type == "Sin" and n.name in outputs]
            return Scripted(dict.fromkeys(sines, lambda value: 1.5 * value)).build(model)

    model = blocks((8,) * 4)
    for name in ("t1", "t3"):
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, [4, 8]))
    found = diagnosed(model, AtOutputs())
    assert {node.name for finding in found.findings for node in finding.nodes} == {"t1", "t3"}


def test_a_bug_that_needs_large_values_is_one_finding_though_some_places_are_right():
    text = """g (float[4, 8] x) => (float[4, 8] y) { s = Mul(x, small)  a = Relu(s)
        l = Mul(x, large)  b = Relu(l)  m = Neg(l)  c = Relu(m)  y = Sum(a, b, c) }"""
    model = model_of(text, small=np.float32(0.1), large=np.float32(9))
    (finding,) = diagnosed(model, Scripted(own={"Relu": lambda x: [x.clip(0, 3)]})).findings
    assert sorted(finding.places) == [("b",), ("c",)]


@pytest.mark.parametrize("seed", range(3))
def test_behind_a_label_no_healthy_node_is_named_for_a_bug_in_several_blocks(seed):
    model = blocks((8,) * 4)
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["y3"], ["label"], "label", axis=1))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("label", 7, [4, 1]))
    engine = CustomEngine(Fusing("Softsign", "Sin", size=-2.0))
    engine.info = dataclasses.replace(engine.info, repeat_seconds=0.0)
    (finding,) = simulate(model, {"x": normal(4, 8, seed=seed)}, engine).findings
    assert sorted(finding.places) == [(f"s{n}", f"t{n}") for n in range(4)]


def test_nodes_that_are_merged_for_sharing_an_input_each_get_their_own(tmp_path):
    class Merging:
        name = "merging"

        def build(self, model):
            products = [node for node in model.graph.node if node.op_type == "MatMul"]
            reads = [node.input[0] for node in products]
            merged = [node.name for at, node in enumerate(products) if node.input[0] in reads[:at]]
            return Scripted(dict.fromkeys(merged, np.negative)).build(model)

    text = """g (float[4, 8] x) => (float[4, 8] y) { h = Sin(x)  q = MatMul(h, u)
        k = MatMul(h, v)  p = Mul(q, k)  y = Tanh(p) }"""
    found = diagnosed(model_of(text, u=(8, 8), v=(8, 8)), Merging(), tmp_path / "f.onnx")
    assert found.fix.changes == ("put two negations before k, to stop fusion and change no value",)
