import numpy as np
import pytest

from bisect_trt.fix.barriers import BARRIERS
from bisect_trt.fix.rewrites import registry
from tests.fix.equivalence import editor_of, op_types, random_feeds
from tests.support import ROOT, parse, run_on_ort


def test_every_rewrite_has_a_test_file_of_its_own():
    files = {path.stem for path in (ROOT / "tests/fix/rewrites").glob("test_*.py")}
    assert files == {f"test_{key}" for key in registry()}


@pytest.mark.parametrize("key", BARRIERS)
def test_a_barrier_changes_no_value_and_no_name(key):
    text = "g (float[n,3] x) => (float[] a, float[] y) { a = Tanh(x)  y = Add(a, a) }"
    editor, feeds = editor_of(parse(text)), random_feeds(parse(text))
    feeds["x"][1] = np.nan
    assert editor.insert_after({"a"}, BARRIERS[key]) == ["a"]
    assert editor.graph().outputs == ("a", "y") and len(op_types(editor.model)) > 3
    np.testing.assert_array_equal(run_on_ort(editor.model, feeds), run_on_ort(parse(text), feeds))


def replaced(text, rewrite):
    editor = editor_of(parse(text))
    return editor.model if editor.replace({"y"}, rewrite) else None


SPLIT = "g (float[4] x) => (float[] y, float[] z) { y, z = Split<num_outputs=2>(x) }"


def test_one_result_may_stand_for_two_outputs_and_unread_nodes_go():
    def rewrite(site):
        site.op("Exp", "x")
        return [site.op("Neg", "x")] * 2

    model = replaced(SPLIT, rewrite)
    assert op_types(model) == ["Neg", "Identity", "Identity"]
    assert np.array(run_on_ort(model, {"x": np.ones(4, "f")})).tolist() == [[-1] * 4] * 2


@pytest.mark.parametrize("results", ["x", ["x", ""]])
def test_a_rewrite_that_lacks_an_output_is_declined(results):
    assert replaced(SPLIT, lambda site: results) is None


def test_constants_are_known_in_every_spelling_unless_two_branches_share_the_name():
    text = """g (bool c) => (int64[] y) <int64 w = {1}> {
        a = Constant<value_ints=[2, 3]>()
        y = If<then_branch = t () => (int64[] r) { k = Constant<value_int=4>() r = Add(k, a) },
               else_branch = e () => (int64[] s) { k = Constant<value_int=5>() s = Add(k, w) }
        >(c) }"""
    seen = {}
    replaced(text, lambda site: seen.update({n: site.constant(n) for n in "wakc"}) or "w")
    assert {n: None if v is None else v.tolist() for n, v in seen.items()} == {
        "w": 1,
        "a": [2, 3],
        "k": None,
        "c": None,
    }
