"""Which file is which input, and what a folder of samples holds."""

import pickle
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

from bisect_trt.core.options import Request
from bisect_trt.errors import InputError
from bisect_trt.inputs.bind import Interface, load_actual, load_expected, load_samples
from bisect_trt.inputs.conform import Hint, Slot
from bisect_trt.session.load import read_problem
from tests.support import parse

F32 = np.dtype(np.float32)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interface(*names, dims=(1,)):
    slots = [Slot(name, F32, dims) for name in names]
    return Interface(slots, [])


def save(folder, files):
    """Each file holds its place in the list."""
    for value, name in enumerate(files.split()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".pb":
            onnx.save_tensor(onnx.numpy_helper.from_array(np.float32([value])), path)
        else:
            with path.open("wb") as file:
                np.save(file, np.float32([value]))


def values(specs, *names, notes=None):
    samples = load_samples(specs.split(), interface(*names), {}, [] if notes is None else notes)
    return [[int(sample.feeds[name][0]) for name in names] for sample in samples]


@pytest.mark.parametrize(
    ("files", "names", "bound"),
    [
        ("mask.npy ids.npy", "ids mask", [1, 0]),
        ("Mask_0.npy in_ids_0.npy", "in/ids:0 mask:0", [1, 0]),
        ("7_mask_fp32.npy 7_ids_fp32.npy", "ids mask", [1, 0]),
        ("input_ids.npy input.npy", "input input_ids", [1, 0]),
        ("mask/0.npy ids/0.npy", "ids mask", [1, 0]),
        ("mask.npy tokens.npy", "ids mask", [1, 0]),
        ("input_1.npy input_0.npy", "input_0 input_1", [1, 0]),
        ("input_1.npy input_2.npy", "input_0 input_1", [0, 1]),
        ("input_0.npy input_1.npy", "input_1 input_2", [0, 1]),
        ("ref/left.npy ref/right.npy", "image ref", [0, 1]),
        ("b.npy a.npy", "ids mask", [0, 1]),
        ("attentionMask.npy inputids.npy", "input_ids attention_mask", [1, 0]),
        ("pixel_mask.npy pixel_values.npy", "pixelValues pixelMask", [1, 0]),
        ("right07.npy left07.npy", "left right", [1, 0]),
        ("x11.npy x1.npy", "x1 x11", [1, 0]),
        ("a.npy b.npy", "b:0 a:0", [1, 0]),
        ("ids.npy masks.npy", "input_ids attention_mask", [0, 1]),
    ],
)
def test_a_file_goes_to_the_input_that_it_is_named_after(tmp_path, files, names, bound):
    save(tmp_path, files)
    assert values(files, *names.split()) == [bound]


def test_a_name_that_is_given_wins_and_an_order_that_was_used_is_told(tmp_path):
    save(tmp_path, "ids.npy mask.npy a.npy b.npy old_mask.npy")
    assert values("mask=ids.npy ids=mask.npy", "ids", "mask", notes=(notes := [])) == [[1, 0]]
    assert values("a.npy b.npy", "ids", "mask", notes=notes) == [[2, 3]]
    assert notes == ["Files not named after an input went in this order: ids, mask."]
    with pytest.raises(InputError, match="suggest another order"):
        values("old_mask.npy a.npy", "ids", "mask")


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ("mask.npy ids.npy", "input_ids attention_mask"),
        ("mask.npy image.npy", "images masks"),
        ("depth3.npy rgb3.npy", "serving_default_rgb:0 serving_default_depth:0"),
    ],
)
def test_names_that_only_resemble_the_inputs_are_never_bound_against_their_sense(
    tmp_path, files, names
):
    save(tmp_path, files)
    with pytest.raises(InputError, match="suggest another order"):
        values(files, *names.split())


@pytest.mark.parametrize(
    "files", ["s/1/x.npy s/1/y.npy s/2/x.npy s/2/y.npy", "s/x1.npy s/y1.npy s/x2.npy s/y2.npy"]
)
def test_a_file_in_a_folder_that_is_named_after_an_output_is_an_expected_value(tmp_path, files):
    save(tmp_path, files)
    samples = load_samples(["s"], Interface(interface("x").inputs, interface("y").inputs), {}, [])
    assert [(each.feeds["x"], each.expected["y"]) for each in samples] == [(0, 1), (2, 3)]


def test_no_array_in_a_file_is_passed_over(tmp_path):
    with (tmp_path / "both.npy").open("wb") as file:
        np.save(file, np.float32([1]))
        np.save(file, np.float32([2]))
    with pytest.raises(InputError, match="holds several arrays"):
        values("both.npy", "x")
    np.savez("set.npz", x=np.float32([1]))
    with zipfile.ZipFile("set.npz", "a") as archive:
        archive.writestr("more.bin", bytes(4))
    with pytest.raises(InputError, match=r"holds more\.bin"):
        values("set.npz", "x")


@pytest.mark.parametrize("specs", ["out/boxes.npy out/scores.npy", "out"])
def test_outputs_go_by_their_files_names_too(tmp_path, specs):
    save(tmp_path, "out/boxes.npy out/scores.npy")
    model = Interface([], interface("scores", "boxes").inputs)
    assert load_expected(specs.split(), model)[0] == {"boxes": 0, "scores": 1}
    assert load_actual(specs.split(), model)["scores"].array == 1


def test_expected_values_for_several_samples_are_refused(tmp_path):
    save(tmp_path, "out/a.npy out/b.npy")
    with pytest.raises(InputError, match="--expected out holds 2 samples"):
        load_expected(["out"], Interface([], interface("y").inputs))


@pytest.mark.parametrize(
    ("files", "specs"),
    [
        ("s/1/ids.npy s/1/mask.npy s/2/ids.npy s/2/mask.npy", "s"),
        ("s/1_ids.npy s/1_mask.npy s/10_ids.npy s/10_mask.npy", "s"),
        ("s/ids1.npy s/mask1.npy s/ids2.npy s/mask2.npy", "s"),
        ("s/ids/a.npy s/mask/a.npy s/ids/b.npy s/mask/b.npy", "s"),
        ("ids/x/a.npy mask/x/a.npy ids/y/b.npy mask/y/b.npy", "mask ids"),
        ("s/a/0/input_0.pb s/a/0/input_1.pb s/b/input_0.pb s/b/input_1.pb", "s"),
    ],
)
def test_files_whose_paths_differ_only_in_an_inputs_name_are_one_sample(tmp_path, files, specs):
    save(tmp_path, files)
    assert values(specs, "ids", "mask") == [[0, 1], [2, 3]]


def test_a_sample_that_lacks_an_input_is_named(tmp_path):
    save(tmp_path, "s/1/ids.npy s/1/mask.npy s/2/ids.npy")
    with pytest.raises(InputError, match=r"input 'mask' beside 2/ids\.npy"):
        values("s", "ids", "mask")


def test_a_folder_is_read_to_any_depth_and_its_other_files_are_counted(tmp_path):
    files = "s/input_0.pb s/a.npy s/unsuffixed s/day2/a.npy s/day10/night/A.NPY far/b.npy"
    save(tmp_path, files)
    (tmp_path / "s/linked").symlink_to(tmp_path / "far")
    (tmp_path / "s/day2/loop").symlink_to(tmp_path / "s")
    for other in ("._a.npy", "day2/cat.jpg", "m.findings.json"):
        (tmp_path / "s" / other).write_text("no tensor")
    samples = load_samples(["s"], interface("x"), {}, notes := [])
    assert [sample.feeds["x"][0] for sample in samples] == [0, 1, 2, 3, 4, 5]
    assert [sample.label for sample in samples[3:5]] == ["day2/a.npy", "day10/night/A.NPY"]
    assert notes == ["Left out 3 files in s with no input to read, such as ._a.npy."]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("b.pt", b"\x80\x02", "pickled"),
        ("b.pkl", pickle.dumps([1]), "pickled"),
        ("b.h5", b"\x89HDF", "no format that is read here"),
        ("b.npy.gz", b"\x1f\x8b", "no format that is read here"),
        ("b.npy", b"\x93NUMPY", "damaged"),
    ],
)
def test_a_tensor_file_that_cannot_be_read_stops_the_run(tmp_path, name, content, words):
    save(tmp_path, "s/a.npy s/deep/a.npy")
    (tmp_path / "s/deep" / name).write_bytes(content)
    with pytest.raises(InputError, match=f"deep/{name} .*{words}"):
        values("s", "x")


@pytest.mark.parametrize(
    ("dims", "hint", "written", "words"),
    [
        (("n", 4), Hint((2, 4), True), np.ones(8, "f8"), "64 bytes.* 32 .* as float64"),
        (("n", 4), Hint((2, 4), True), np.ones(8, "f2"), "as float16 or bfloat16"),
        (("n", 4), Hint((2, 4), True), np.ones(12, "f4"), "2x4 of float32. Check the type"),
        (("n", 4), Hint((2, 4), False), np.ones(8, "f8"), "as float64"),
        ((2, 4), None, np.ones(8, "u1"), "as uint8 or int8"),
    ],
)
def test_raw_bytes_must_fill_the_shape_that_was_given(dims, hint, written, words):
    written.tofile("x.bin")
    with pytest.raises(InputError, match=words):
        load_samples(["x.bin"], interface("x", dims=dims), {"x": hint}, [])


@pytest.mark.parametrize("hint", [None, Hint((2, 4), False), Hint((3, 4), True)])
def test_raw_bytes_set_a_size_that_was_left_open(hint):
    np.arange(12, dtype="f").tofile("x.bin")
    (sample,) = load_samples(["x.bin"], interface("x", dims=("n", 4)), {"x": hint}, [])
    np.testing.assert_array_equal(sample.feeds["x"], np.arange(12).reshape(3, 4))


@pytest.mark.parametrize("form", ["f4.npy", "f8.npy", "f4.npz", "f4.pb", "f4.bin"])
def test_samples_beyond_their_share_of_the_limit_are_not_held_in_memory(tmp_path, form):
    onnx.save(parse("g (float[65536] x) => (float[65536] y) { y = Neg(x) }"), "m.onnx")
    (tmp_path / "s").mkdir()
    writers = {"npy": np.save, "npz": np.savez, "bin": lambda path, x: x.tofile(path)}
    writers["pb"] = lambda path, x: onnx.save_tensor(onnx.numpy_helper.from_array(x), path)
    for number in range(40):  # 10 MiB in all.
        writers[form[3:]](f"s/{number}.{form}", np.full(65536, number, form[:2]))
    request = Request(tmp_path / "m.onnx", inputs=["s"], max_memory="32M")
    tracemalloc.start()
    samples = read_problem(request, tmp_path, []).samples
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert [set(sample.feeds["x"][::999]) for sample in samples] == [{n} for n in range(40)]
