import json
import pickle
import struct

import ml_dtypes
import numpy as np
import onnx
import pytest
from polygraphy.json import save_json

from bisect_trt.errors import InputError
from bisect_trt.inputs.bind import Interface, load_expected, load_samples
from bisect_trt.inputs.conform import Slot
from bisect_trt.inputs.generate import random_feeds, stretch, with_distinct_rows

X = np.arange(6, dtype=np.float32).reshape(1, 2, 3) / 4
F32 = np.dtype(np.float32)
ONE = Interface([Slot("x", F32, ("n", 2, 3))], [Slot("y", F32, ("n", 2, 3))])
TWO = Interface([*ONE.inputs, Slot("ids", np.dtype(np.int32), (2,))], ONE.outputs)


def _safetensors(path):
    header = json.dumps(
        {"x": {"dtype": "BF16", "shape": X.shape, "data_offsets": [0, 12]}}
    ).encode()
    path.write_bytes(
        struct.pack("<Q", len(header)) + header + X.astype(ml_dtypes.bfloat16).tobytes()
    )


def _test_data_set(path):
    (folder := path / "test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(X), folder / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(-X), folder / "output_0.pb")


WRITERS = {
    "plain.npy": lambda p: np.save(p, X),
    "fortran.npy": lambda p: np.save(p, np.asfortranarray(X)),
    "big_endian.npy": lambda p: np.save(p, X.astype(">f4")),
    "double.npy": lambda p: np.save(p, X.astype(np.float64)),
    "no_batch.npy": lambda p: np.save(p, X[0]),
    "a=b.npy": lambda p: np.save(p, X),
    "positional.npz": lambda p: np.savez(p, X),
    "named.npz": lambda p: np.savez_compressed(p, x=X, y=-X),
    "tensor.pb": lambda p: onnx.save_tensor(onnx.numpy_helper.from_array(X, "x"), p),
    "raw.bin": lambda p: X.tofile(p),
    "polygraphy.json": lambda p: save_json([{"x": X}], str(p)),
    "named.json": lambda p: p.write_text(json.dumps({"x": X.tolist()})),
    "bare_utf16.json": lambda p: p.write_text(json.dumps(X.tolist()), encoding="utf-16"),
    "x.safetensors": _safetensors,
    "suite": _test_data_set,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_saved_form_gives_the_same_tensor(tmp_path, name):
    WRITERS[name](tmp_path / name)
    notes = []
    (sample,) = load_samples([str(tmp_path / name)], ONE, {}, notes)
    np.testing.assert_array_equal(sample.feeds["x"], X, strict=True)
    assert sample.feeds["x"].flags.c_contiguous
    assert bool(notes) == (name in ("double.npy", "no_batch.npy", "raw.bin", "x.safetensors"))
    assert ("y" in sample.expected) == (name in ("named.npz", "suite"))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda p: np.save(p, {"x": X}), "allow_pickle=True"),
        ("a.pkl", lambda p: p.write_bytes(pickle.dumps(X)), "pickle.load"),
        ("a.npy", lambda p: np.save(p, X.astype(np.uint8)), "not been scaled"),
        ("a.npy", lambda p: np.save(p, X.astype(np.float64) * 1e300), "would be lost"),
        ("a.npy", lambda p: np.save(p, X.transpose(0, 2, 1)), "channels-last"),
        ("a.npy", lambda p: p.write_bytes(b""), "empty"),
        ("a.npy", lambda p: p.write_bytes(b"\x93NUMPY\x01\x00\x04\x00{(( "), "damaged"),
        ("a.npz", lambda p: p.write_bytes(b"PK\x03\x04junk"), "damaged"),
        ("a.npz", lambda p: np.savez(p, X, X), "does not say which input"),
        ("a.npz", lambda p: np.savez(p, z=X), "no input 'z'"),
        ("a.bin", lambda p: p.write_bytes(bytes(20)), "has 20 bytes"),
        ("a.json", lambda p: p.write_text("[[1, 2], [3]]"), "differ in length"),
        ("a.json", lambda p: p.write_text('[["1"]]'), "other than numbers"),
        ("a.json", lambda p: p.write_text("[" * 100000), "damaged"),
        ("a.safetensors", lambda p: p.write_bytes(b"\xff" * 16), "damaged"),
    ],
)
def test_a_lossy_ambiguous_or_unsafe_file_is_refused(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        load_samples([str(tmp_path / name)], ONE, {}, [])


def test_integers_are_narrowed_only_when_they_fit(tmp_path):
    np.save(tmp_path / "x.npy", X)
    specs = [f"ids={tmp_path}/ids.npy", f"x={tmp_path}/x.npy"]
    np.save(tmp_path / "ids.npy", np.array([1, 2]))
    assert load_samples(specs, TWO, {}, [])[0].feeds["ids"].dtype == np.int32
    np.save(tmp_path / "ids.npy", np.array([1, 2**40]))
    with pytest.raises(InputError, match="would be lost"):
        load_samples(specs, TWO, {}, [])


def test_trtexecs_exported_output_is_read(tmp_path):
    (tmp_path / "o.json").write_text(
        '[{ "name" : "y", "dimensions" : "1x2x3", "values" : [ 1, -nan, inf, -inf, 5, 6 ]}]'
    )
    expected = load_expected([str(tmp_path / "o.json")], ONE)[0]["y"]
    np.testing.assert_array_equal(expected, [[[1, np.nan, np.inf], [-np.inf, 5, 6]]])


def test_random_token_ids_are_in_range_and_masks_are_zeros_and_ones():
    integers = np.dtype(np.int64)
    slots = [
        Slot("ids", integers, ("b", "s"), indexes=50),
        Slot("m", integers, ("b", "s"), mask=True),
    ]
    feeds = random_feeds(slots, {"ids": (4, 100)})
    assert (feeds["ids"].min(), feeds["ids"].max(), feeds["m"].shape) == (0, 49, (4, 100))
    assert set(feeds["m"].flat) == {0, 1} and feeds["m"][:, 0].all()


def test_a_stretched_batch_has_copies_or_distinct_rows():
    assert len({row.tobytes() for row in stretch(X, (9, 2, 3))}) == 1
    assert (
        len(
            {
                row.tobytes()
                for row in with_distinct_rows(
                    stretch(X, (9, 2, 3)), X.shape, Slot("x", X.dtype, None)
                )
            }
        )
        == 9
    )


def _results(runs):
    return {"polygraphy_class": "RunResults", "lst": runs}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "no samples"),
        (_results([]), "no samples"),
        (_results([["runner", []]]), "no samples"),
        (_results([["runner", [{"outputs": {}}]]]), "a sample with no tensors"),
        ({}, "a sample with no tensors"),
        ([{}], "a sample with no tensors"),
        ([{"x": X.tolist()}, {}], "a sample with no tensors"),
        (_results([[]]), "damaged"),
        (_results(None), "damaged"),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_json_that_holds_nothing_is_refused(tmp_path, document, message, named):
    (path := tmp_path / "empty.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        load_samples([f"{'x=' * named}{path}"], ONE, {}, [])
    with pytest.raises(InputError, match=message):
        load_expected([f"{'y=' * named}{path}"], ONE)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("~nouser/x.npy", "no such home"),
        ("x=~nouser/x", "no such home"),
        ("x" * 300, "Cannot read"),
    ],
    ids=["user", "named", "long"],
)
def test_a_path_that_can_name_no_file_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        load_samples([spec], ONE, {}, [])
