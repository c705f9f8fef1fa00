import json
import shutil

import jsonschema
import numpy as np
import onnx
import pytest

from bisect_trt.core.options import Request
from bisect_trt.errors import InputError
from bisect_trt.quantisation.calibration import read_cache, with_pairs
from bisect_trt.session.load import read_problem
from bisect_trt.session.sources import files_read
from fixtures.quantised import BAD_SCALES, peaks_of
from tests.quantisation.support import error_between, graph_of, residual_network
from tests.support import FIXTURES, ROOT

FOLDER = FIXTURES / "bad_scales"
MODEL, FLOAT, INPUTS = FOLDER / "model.onnx", FOLDER / "float.onnx", FOLDER / "inputs"
SAMPLES = [{"x": np.load(path)} for path in sorted(INPUTS.iterdir())]
SCHEMA = json.loads((ROOT / "bisect_trt" / "findings.schema.json").read_text())
HEADER = "TRT-8601-EntropyCalibration2\n"


@pytest.fixture
def healthy(stand_in):
    """Not ONNX Runtime, whose fused INT8 products overflow on an x86 CPU without VNNI."""
    return "--python", stand_in("10.16.0").python


@pytest.fixture
def few(tmp_path):
    """Each sample costs seconds of repeated runs. A fix is still checked on them all."""
    (folder := tmp_path / "few").mkdir()
    for path in sorted(INPUTS.iterdir())[:4]:
        shutil.copy(path, folder)
    return folder


def cache_of(peaks):
    bits = {name: np.float32(peak / 127).view(np.uint32) for name, peak in peaks.items()}
    return HEADER + "".join(f"{name}: {value:x}\n" for name, value in bits.items())


def test_saved_findings_lead_to_a_fix_that_keeps_every_quantiser(command, healthy, few, tmp_path):
    flags = ["-i", few, "--float-model", FLOAT, "--max-error", "0.05", *healthy]
    found = command("run", MODEL, *flags, "--bundle", "b")
    assert (found.status, found.named) == (1, [[f"{name}_q" for name in BAD_SCALES]])
    assert found.json["quantisation"]["exclude"] == ["down0", "up1"]
    assert "no engine is at fault" in found.text and len(found.out.splitlines()) <= 40
    fixed = command("fix", "model.findings.json", *healthy, "-o", "fixed.onnx")
    jsonschema.validate(fixed.json, SCHEMA)
    assert fixed.status == 0 and "20 of 20 quantisers" in fixed.text
    assert fixed.json["fix"]["latency_after"] and fixed.json["fix"]["latency_float32"]
    assert error_between(onnx.load(tmp_path / "fixed.onnx"), onnx.load(FLOAT), SAMPLES) < 0.05


def test_a_calibration_cache_is_simulated_and_fixed_with_pairs(command, healthy, few, tmp_path):
    peaks = peaks_of(onnx.load(FLOAT), SAMPLES)
    (tmp_path / "int8.cache").write_text(cache_of({**peaks, "gelu1_out": peaks["gelu1_out"] / 10}))
    flags = ["-i", few, "--trtexec", "--int8 --calib=int8.cache", "--max-error", "0.05"]
    result = command("fix", FLOAT, *flags, *healthy, "-o", "fixed.onnx")
    assert (result.status, result.named, result.finding["proven"]) == (0, [["down1"]], False)
    assert "This simulates your INT8 engine" in result.text
    assert result.json["fix"]["recovery"]["layers_left"] == 16
    assert error_between(onnx.load(tmp_path / "fixed.onnx"), onnx.load(FLOAT), SAMPLES) < 0.05


def test_a_simulation_within_the_limit_is_no_agreement(command, healthy, tmp_path):
    (tmp_path / "int8.cache").write_text(cache_of(peaks_of(onnx.load(FLOAT), SAMPLES)))
    flags = ["-i", INPUTS, "--calib", "int8.cache", "--max-error", 1, *healthy]
    result = command("run", FLOAT, *flags)
    assert result.status == 3 and result.json["quantisation"]["acceptable"]


def test_a_cache_gives_pairs_to_layers_and_skip_connections_that_have_a_scale(tmp_path):
    model, samples = residual_network()
    peaks = peaks_of(model, samples)
    del peaks["x"]
    (tmp_path / "cache").write_text(cache_of({**peaks, "all: zeros": 0}))
    scales = read_cache(tmp_path / "cache")
    assert scales == pytest.approx({name: peak / 127 for name, peak in peaks.items()})
    graph, unscaled = with_pairs(graph_of(model), scales)
    fed = {graph.nodes[i].name for dq in graph.dequantizers for i in graph.readers(dq)}
    assert (fed, unscaled) == ({"inner", "outer", "join", "head"}, ("stem",))
    assert 0 < error_between(graph.model, model, samples) < 0.05


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FLOAT, {"max_error": 0.1}, "has no Q/DQ pair"),
        (FLOAT, {"float_model": MODEL}, "has no Q/DQ pair"),
        (MODEL, {"float_model": MODEL}, "is quantised too"),
        (MODEL, {"max_error": 0.1, "inputs": ()}, "Random data"),
        (MODEL, {"float_model": FOLDER / "absent.onnx"}, "Cannot read the model"),
        (MODEL, {"float_model": FIXTURES / "sign_flip/model.onnx"}, "in the float model"),
        (MODEL, {"calib": HEADER + "x: 3c010a14"}, "would ignore a calibration cache"),
        (FLOAT, {"calib": HEADER + "other: 3c010a14"}, "has no scale for any"),
        (FLOAT, {"calib": HEADER + "x: 3c01"}, "Line 2"),
        (FLOAT, {"calib": "x: 3c010a14"}, "does not start as"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, model, options, message):
    if "calib" in options:
        (tmp_path / "cache").write_text(options["calib"])
        options = {"calib": tmp_path / "cache"}
    with pytest.raises(InputError, match=message):
        read_problem(Request(model, **{"inputs": [str(INPUTS)], **options}), tmp_path, [])


def test_a_sweep_knows_that_the_float_model_and_the_cache_are_read(tmp_path):
    (tmp_path / "cache").touch()
    request = Request(MODEL, float_model=FLOAT, trtexec="--calib=cache")
    assert {FLOAT, tmp_path / "cache"} <= set(files_read(request, tmp_path))
