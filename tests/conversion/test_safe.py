"""What `fix --fp16` writes holds on inputs that it never saw, and the report says why."""

import numpy as np
import pytest

from bisect_trt.conversion.kept import Kept
from bisect_trt.conversion.request import ConversionRequest
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.fix.vary import Variations
from bisect_trt.graph.index import Graph
from bisect_trt.report.terminal import as_text
from tests.conversion.support import Typed, converted, error_on, model_of, normal
from tests.support import ON_ORT, TamperedEngine, parse

SQUARES = """g (float[4,8] x) => (float[4,8] y) <int64[1] last = {-1}> {
    square = Mul(x, x)  mean = ReduceMean(square, last)  root = Sqrt(mean)  y = Div(x, root) }"""
NORMALISED = """g (float[4,8] x) => (float[4,8] y) <int64[1] last = {-1}, float tiny = {1e-12}> {
    sizes = Abs(x)  norm = ReduceSum(sizes, last)  floor = Max(norm, tiny)  y = Div(x, floor) }"""
X = normal(4, 8)
PADDED = X * np.float32([[1], [1], [1], [0]])


def test_a_sample_near_the_limit_leaves_room_for_a_larger_one(tmp_path):
    found, written = converted(tmp_path, model := parse(SQUARES), [{"x": 40 * X}])
    assert found.fix.float32_nodes == ("square", "mean") and not found.warnings
    assert error_on({"x": 150 * X}, model, written) < 1e-3
    room = found.fix.headroom
    assert room.tensor == "mean" and room.share == pytest.approx(room.peak / 65504)
    assert "nearest to overflow is mean" in as_text(found)


def test_the_margin_can_be_changed(tmp_path):
    asked = ConversionRequest(margin=2)
    found, _ = converted(tmp_path, parse(SQUARES), [{"x": 40 * X}], conversion=asked)
    assert not found.fix.float32_nodes and found.fix.headroom.tensor == "square"


def test_a_stream_that_is_large_in_one_block_is_protected_in_all(tmp_path):
    text = """g (float[4,8] x) => (float[4,8] y) {
        a = MatMul(x, w)  s = Add(x, a)  n = Tanh(s)  b = MatMul(n, v)  y = Add(s, b) }"""
    model = model_of(text, w=normal(8, 8, scale=100), v=normal(8, 8, scale=2000, seed=1))
    found, written = converted(tmp_path, model, [{"x": X}])
    scaled = [name for g in found.fix.float32_groups if g.how == "scaled" for name in g.nodes]
    assert scaled == ["a", "b"] and error_on({"x": 200 * X}, model, written) < 1e-3
    assert {weight.data_type for weight in written.graph.initializer if weight.dims} == {10}


@pytest.mark.parametrize(("usual", "how"), [(1, "scaled"), (1e-3, "sums")])
def test_weights_are_scaled_down_only_while_they_keep_their_digits(tmp_path, usual, how):
    text = "g (float[4,8] x) => (float[4,8] y) { y = Gemm(x, w, bias) }"
    weights = normal(8, 8, scale=usual)
    weights[0, 0] = 6e4
    model = model_of(text, w=weights, bias=normal(8, scale=usual, seed=1))
    found, written = converted(tmp_path, model, [{"x": X}])
    assert [group.how for group in found.fix.float32_groups] == [how]
    right, got = (Typed().build(each)({"x": 4 * X})[0] for each in (model, written))
    assert np.allclose(got, right, rtol=2e-3, atol=0.02 * usual)


def gated_layer(weights, data="Mul(h, h)", result="Add(x, last)"):
    text = f"""g (float[4,8] x) => (float[4,8] y) {{
        h = MatMul(x, v)  gate = {data}  last = Gemm(gate, w, bias)  y = {result} }}"""
    return model_of(text, v=np.eye(8, dtype=np.float32), w=weights, bias=normal(8, scale=900))


def treatments(found):
    return {name: group.how for group in found.fix.float32_groups for name in group.nodes}


@pytest.mark.parametrize("gain", [0.01, 30])
def test_a_product_of_large_data_stays_in_fp16_and_keeps_the_margin(tmp_path, gain):
    model = gated_layer(normal(8, 8, scale=gain, seed=1))
    found, written = converted(tmp_path, model, [{"x": 60 * X}])
    assert treatments(found)["last"] == "scaled"
    assert found.fix.headroom.share <= 1 / 16
    for size in (0, 1, 220):
        assert error_on({"x": size * X}, model, written) < 1e-3


def test_data_are_not_scaled_so_far_down_that_small_ones_are_lost(tmp_path):
    found, _ = converted(tmp_path, gated_layer(normal(8, 8, seed=1)), [{"x": 300 * X}])
    assert treatments(found)["last"] == "float32"


@pytest.mark.parametrize("unlike", [{"data": "Mul(h, x)"}, {"result": "Abs(last)"}])
def test_raw_features_and_data_with_no_skip_around_them_are_not_scaled(tmp_path, unlike):
    model = gated_layer(normal(8, 8, seed=1), **unlike)
    found, _ = converted(tmp_path, model, [{"x": 60 * X}])
    assert treatments(found)["last"] == "float32"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_row_that_is_masked_throughout_is_the_originals(tmp_path, precision):
    text = """g (float[4,8] x, float[4,8] mask) => (float[4,8] y) <float fill = {-3.4028e38}> {
        bias = Mul(mask, fill)  scores = Add(x, bias)  y = Softmax(scores) }"""
    sample = {"x": X - 30, "mask": np.zeros_like(X)}
    _, written = converted(tmp_path, model := parse(text), [sample], precision=precision)
    assert error_on({**sample, "mask": np.ones_like(X)}, model, written) == 0


def test_an_engine_that_skips_casts_cannot_pass_a_model_that_needs_it_to(tmp_path, monkeypatch):
    """Without the margin, only the reference stands between the overflow and the file."""
    monkeypatch.setattr("bisect_trt.fix.protection.protected", lambda *_: Kept())
    model, sample = parse(SQUARES), {"x": 300 * X}
    found, written = converted(tmp_path, model, [sample], TamperedEngine())
    assert found.fix.attempts[0].result.startswith("with every Cast honoured")
    assert error_on(sample, model, written) < 1e-3


def test_nodes_that_replace_a_refused_one_are_protected_too(tmp_path):
    class Picky(Typed):
        def build(self, model):
            if any(
                node.op_type == "Einsum" and "N" in str(node.attribute[0].s)
                for node in model.graph.node
            ):
                raise ValueError("no capital letters")
            return super().build(model)

    text = """g (float[4,8] x) => (float[4] y) {
        square = Einsum<equation = "Nc,Nc->N">(x, x)  y = Sqrt(square) }"""
    _, written = converted(tmp_path, model := parse(text), [{"x": 40 * X}], CustomEngine(Picky()))
    assert error_on({"x": 400 * X}, model, written) < 1e-3


def test_the_speed_is_told_against_the_fp32_original(command, tmp_path):
    (tmp_path / "m.onnx").write_bytes(parse(SQUARES).SerializeToString())
    np.save(tmp_path / "x.npy", X)
    result = command("fix", "m.onnx", "-i", "x.npy", "--fp16", *ON_ORT, "-o", "f.onnx")
    fix = result.json["fix"]
    assert fix["latency_float32"] and fix["latency_after"] and fix["latency_before"] is None
    assert "times the speed of the FP32 original" in result.text
    assert 1e-4 < fix["after"][0]["error"] < 1e-3


@pytest.mark.builder
def test_with_no_gpu_the_report_opens_with_the_model_and_its_simulated_error(command, tmp_path):
    (tmp_path / "m.onnx").write_bytes(parse(NORMALISED).SerializeToString())
    np.save(tmp_path / "x.npy", X)
    flags = ("-i", "x.npy", "--fp16", "--allow-unverified", "-o", "f.onnx")
    result = command("fix", "m.onnx", *flags, CUDA_VISIBLE_DEVICES="")
    assert result.status == 0 and result.out.startswith("UNVERIFIED  The FP16 model builds")
    fix = result.json["fix"]
    assert fix["simulated"] and 1e-4 < fix["after"][0]["error"] < 1e-3
    assert "3 nodes for an epsilon or a bound" in result.text and "INCONCLUSIVE" not in result.out


@pytest.mark.parametrize(("offset", "kept"), [(30, ()), (3000, ("scores", "scaled", "y"))])
def test_scores_that_are_too_large_for_their_softmax_stay_in_fp32(tmp_path, offset, kept):
    text = """g (float[4,8] x) => (float[4,8] y) <float half = {0.5}> {
        scores = MatMul(x, w)  scaled = Mul(scores, half)  y = Softmax(scaled) }"""
    weights, x = normal(8, 8, seed=1), X.copy()
    weights[0], x[:, 0] = offset, 1
    found, written = converted(tmp_path, model := model_of(text, w=weights), [{"x": x}])
    assert found.fix.float32_nodes == kept and error_on({"x": x}, model, written) < 0.01


def gated(gain, last):
    """Token 3 is in no sample. Its first channel is `gain` times the others', before 8 products."""
    table = normal(40, 8)
    table[3, 0] = gain
    products = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(8))
    text = f"""g (int64[16] ids) => (float[16,8] y) {{
        h0 = Gather(table, ids)  {products}  {last} }}"""
    model = model_of(text, table=table, w=np.eye(8, dtype=np.float32))
    ids = np.int64([0, 39, 9, 20, 7, 31, 12, 5, 28, 16, 8, 33, 6, 24, 11, 19])
    return model, {"ids": ids}, {"ids": np.where(ids == 9, 3, ids)}


def test_the_report_gives_the_error_of_a_rare_input_that_no_sample_is_like(tmp_path):
    model, sample, rare = gated(190.3, "y = Sin(h8)")
    found, written = converted(tmp_path, model, [sample])
    (on_samples,), on_rare = found.fix.after, error_on(rare, model, written)
    assert 5 * on_samples.error < on_rare < 3 * found.fix.varied.error
    assert "a search of 32 inputs like yours" in as_text(found)


def test_an_overflow_on_a_varied_input_is_removed(tmp_path):
    model, sample, rare = gated(900, "square = Mul(h8, h8)  y = Sqrt(square)")
    found, written = converted(tmp_path, model, [sample])
    assert "square" in found.fix.float32_nodes
    assert error_on(rare, model, written) < 1e-2


def test_an_output_below_a_ranking_is_not_searched_for_near_ties(tmp_path):
    last = "k = Constant<value_ints = [8]>()  v, i = TopK(h8, k)  y = GatherElements<axis=1>(h0, i)"
    model, sample, _ = gated(1, last)
    found, _ = converted(tmp_path, model, [sample])
    assert found.fix.status == "fixed" and found.fix.varied is None


def test_a_sample_too_short_to_vary_does_not_end_the_search(tmp_path):
    model, sample, _ = gated(1, "y = Tanh(h8)")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "tokens"
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "tokens"
    found, _ = converted(tmp_path, model, [{"ids": sample["ids"][:1]}, sample])
    assert found.fix.varied.inputs > 8


def test_an_output_that_crosses_zero_is_held_to_its_usual_size(tmp_path):
    """Where the last two tokens are alike, all that is left is an offset that FP16 rounds."""
    last = """ends = Constant<value_ints = [14, 1, 1]>()  offset = Constant<value_float = 0.001>()
        head, a, b = Split(h8, ends)  more = Add(a, offset)  y = Sub(more, b)"""
    model, sample, _ = gated(1, last)
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    found, _ = converted(tmp_path, model, [sample])
    assert found.fix.varied.error < 0.005


def test_only_tokens_and_signals_are_varied_and_each_feature_keeps_its_scale(tmp_path):
    text = """g (int32[1,10] ids, int64[1,10] positions, float[1,1,64] sound, float[2,40] table,
                 float[1,32,40] rows) => (float[] a, float[] b, float[] c, float[] d, float[] e) {
        a = Gather(words, ids)  b = Gather(words, positions)  s = Neg(sound)  c = Conv(s, k)
        d = MatMul(table, w)  e = MatMul(rows, w) }"""
    model = model_of(text, words=normal(100, 4), k=normal(1, 1, 3), w=normal(40, 4))
    scales = np.float32(10.0 ** np.arange(-20, 20))
    feeds = {
        "ids": np.int32([[7, 90, 12, 55, 7, 31, 64, 8, 23, 40]]),
        "positions": np.arange(10)[None],
        "sound": normal(1, 1, 64),
        "table": normal(2, 40) * scales / 9,
        "rows": normal(1, 32, 40) * scales / 9,
    }
    variations, changed = Variations(Graph(model, tmp_path), np.random.default_rng(0)), set()
    for _ in range(50):
        varied = variations.of(feeds, feeds)
        assert (np.abs(varied["rows"]) < scales).all()
        for name, own in feeds.items():
            assert (varied[name].dtype, varied[name].shape) == (own.dtype, own.shape)
            assert own.min() <= varied[name].min() and varied[name].max() <= own.max()
            if not np.array_equal(varied[name], own):
                changed.add(name)
    assert changed == {"ids", "sound", "rows"}


@pytest.mark.parametrize(("side", "lengths"), [("right", range(3, 13)), ("left", [12])])
def test_a_varied_text_is_one_that_a_tokenizer_could_give(tmp_path, side, lengths):
    text = """g (int64[2,16] input_ids, bool[2,16] attention_mask) => (float[] a, float[] b) {
        a = Gather(words, input_ids)  b = Cast<to = 1>(attention_mask) }"""
    graph = Graph(model_of(text, words=normal(100, 4)), tmp_path)
    variations = Variations(graph, np.random.default_rng(0))
    start, end, ids = 98, 99, np.zeros((2, 16), np.int64)
    ids[0, :12], ids[1, :5] = (start, *range(40, 30, -1), end), (start, 7, 9, 8, end)
    if side == "left":
        ids[0], ids[1] = np.roll(ids[0], 4), np.roll(ids[1], 11)
    sample, seen = {"input_ids": ids, "attention_mask": ids > 0}, set()
    for _ in range(300):
        varied = {**sample, **variations.of(sample, sample)}
        assert np.array_equal(varied["attention_mask"], varied["input_ids"] > 0)
        assert varied["attention_mask"].dtype == bool
        first, second = (row[row > 0] for row in varied["input_ids"])
        assert (first[0], first[-1], second[0], second[-1]) == (start, end, start, end)
        seen.add(tuple(first))
    assert len(seen) > 100 and {len(each) for each in seen} == set(lengths)


def test_ids_with_no_mask_are_not_cut_short(tmp_path):
    """In a list of edges, that would give one node hundreds of them."""
    text = "g (int64[400] targets) => (float[] y) { y = Gather(nodes, targets) }"
    graph = Graph(model_of(text, nodes=normal(100, 4)), tmp_path)
    feeds, variations = (
        {"targets": np.arange(400)[::-1] // 4},
        Variations(graph, np.random.default_rng(0)),
    )
    varied = [variations.of(feeds, feeds)["targets"] for _ in range(50)]
    assert max(np.bincount(each).max() for each in varied) < 20
