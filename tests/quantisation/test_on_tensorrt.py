"""A quantised transformer on TensorRT-RTX. Without a GPU, as far as building goes."""

import ml_dtypes
import numpy as np
import pytest

from fixtures import quantised
from fixtures.faults import large_logit
from tests.quantisation.support import by_onnx_runtime, chain

# A type, its bad scales, and a limit that it meets with good ones. FP8 forgives a wide range.
TYPES = {
    "int8": (np.int8, quantised.BAD_SCALES, 0.06),
    "fp8": (ml_dtypes.float8_e4m3fn, {"gelu0": 0.1}, 0.12),
}


def flags_for(folder, name, healthy=False, **sizes):
    dtype, factors, limit = TYPES[name]
    quantised.write(folder, dtype, {} if healthy else factors, **sizes)
    culprits = [] if healthy else [f"{tensor}_q" for tensor in factors]
    flags = ["model.onnx", "-i", "inputs", "--float-model", "float.onnx", "--max-error", limit]
    return flags, culprits, limit


@pytest.mark.builder
def test_zero_points_that_the_parser_refuses_go_and_the_layers_stay(command, tmp_path):
    original, samples = chain(count=2)
    by_onnx_runtime(tmp_path, original, samples)
    np.save(tmp_path / "x.npy", samples[0]["x"])
    flags = ["-i", "x.npy", "--float-model", "float.onnx", "--max-error", 0.1, "--allow-unverified"]
    result = command("fix", "model.onnx", *flags, "-o", "fixed.onnx")
    recovery = result.json["fix"]["recovery"]
    assert (result.status, recovery["layers_left"]) == (0, 3) and recovery["symmetric"]


@pytest.mark.builder
def test_a_fixed_fp8_transformer_builds(command, tmp_path):
    flags, culprits, _ = flags_for(tmp_path, "fp8", blocks=1, samples=2)
    result = command("fix", *flags, "-o", "fixed.onnx", "--allow-unverified")
    assert (result.status, result.named) == (0, [culprits]) and (tmp_path / "fixed.onnx").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("name", TYPES)
def test_a_fixed_transformer_is_verified_with_its_latency(command, tmp_path, name):
    flags, culprits, limit = flags_for(tmp_path, name, width=512, tokens=128)
    result = command("fix", *flags, "-o", "fixed.onnx")
    print(result.out)
    fix = result.json["fix"]
    assert (fix["status"], result.named) == ("fixed", [culprits])
    assert fix["before"][0]["error"] > limit >= fix["after"][0]["error"]
    assert fix["recovery"]["layers_left"] == 12
    assert fix["latency_before"] and fix["latency_after"] and fix["latency_float32"]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "healthy"), [("int8", False), ("int8", True), ("fp8", False)])
def test_a_buried_engine_fault_is_told_from_the_loss(command, tmp_path, name, healthy):
    def fault(b, x):
        return large_logit(b, x, (64,))

    flags, culprits, _ = flags_for(tmp_path, name, healthy, width=64, samples=4, halfway=fault)
    result = command("run", *flags)
    print(result.out)
    kinds = [finding["kind"] for finding in result.json["findings"]]
    found = dict(zip(kinds, result.named, strict=True))
    assert found == {"operator": ["log_sum"], **({} if healthy else {"precision": culprits})}
    assert result.json["quantisation"]["acceptable"] is healthy
