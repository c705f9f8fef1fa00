"""A finished row stands only while every file that it read is unchanged."""

import numpy as np
import onnx
import pytest

from bisect_trt.sweep.job import RowJob, RowRunner
from bisect_trt.sweep.plan import Row
from tests.support import parse


@pytest.fixture
def stamp(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(RowRunner, "_machine", lambda *_: "")
    for name in ("model", "good"):
        model = parse("g (float[4] x) => (float[4] y) { y = Add(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4, "f"), "w"))
        apart = {"save_as_external_data": True, "location": f"{name}.data", "size_threshold": 0}
        onnx.save(model, tmp_path / f"{name}.onnx", **apart)
    return lambda *flags, model="model.onnx": RowRunner()._stamp(
        RowJob(tmp_path, Row(model, flags=flags))
    )


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--trtexec=trtexec --loadInputs='a:0':a.bin,b:b.bin", "b.bin"),
        ("--trtexec=--loadInputs=x:~/x.bin", "home/x.bin"),
        ("--trtexec=--staticPlugins=a.so,b.so", "b.so"),
        ("--trtexec=--timingCacheFile=cache", "cache"),
        ("--trtexec=--loadEngine=e.plan", "e.plan"),
        ("--provider-option=trt_extra_plugin_lib_paths=a.so;b.so", "b.so"),
        ("--input=~/x.npy", "home/x.npy"),
        ("--input=a=b=lr=3/x.npy", "lr=3/x.npy"),
        ("--input=samples", "samples/test_data_set_0/output_0.pb"),
        ("--expected=y=y.npy", "y.npy"),
        ("--good=good.onnx", "good.data"),
        ("--seed=1", "model.data"),
    ],
)
def test_a_change_to_a_file_that_is_read_changes_the_stamp(stamp, tmp_path, flag, name):
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("one")
    before = stamp(flag)
    (tmp_path / "other.npy").touch()
    assert stamp(flag) == before != ""
    file.write_text("another")
    assert stamp(flag) not in (before, "")


def test_weights_in_a_hugging_face_cache_count(stamp, tmp_path):
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for name, blob in (("model.onnx", "1f"), ("model.data", "2e")):
        (snapshot / name).symlink_to((tmp_path / name).rename(tmp_path / "blobs" / blob))
    before = stamp(model="snapshots/main/model.onnx")
    (tmp_path / "blobs/2e").write_text("other weights, and more")
    assert stamp(model="snapshots/main/model.onnx") not in (before, "")
