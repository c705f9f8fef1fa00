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
