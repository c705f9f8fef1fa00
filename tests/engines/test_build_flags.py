"""A pasted line's flags reach the builder, and those that we print work, on the stand-in."""

import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.standin.interpreter import Fault
from tests.support import parse

# In FP16 the square overflows.
OVERFLOW = """g (float[4,4] x) => (float[4,4] y) {
    square = Mul(x, x)  root = Sqrt(square)  y = Neg(root) }"""


@pytest.fixture
def model(cli):
    onnx.save(parse(OVERFLOW, 17), "m.onnx")
    np.save("x.npy", np.linspace(100, 400, 16, dtype=np.float32).reshape(4, 4))
    return "m.onnx -i x.npy"


def saved():
    return json.loads(Path("m.findings.json").read_text())


def test_every_flag_reaches_the_builder_and_none_blocks_agreement(
    stand_in, cli, model, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    source = "void getCreators(void) {}"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", "p.so"], input=source.encode(), check=True)
    line = """NVIDIA_TF32_OVERRIDE=0 trtexec --fp16 --bf16 --device=1 --maxAuxStreams=0 > log
        --memPoolSize=workspace:1G,tacticSharedMem:48K --dynamicPlugins=p.so --avgTiming=2
        --inputIOFormats=fp16:chw --outputIOFormats=fp16:chw --precisionConstraints=obey
        --layerPrecisions=squ*:fp32,\\'root\\':fp32 --layerOutputTypes=square:fp32 && ls -l"""
    installed = stand_in("10.3.0")
    status, said = cli(installed, f"run {model} --trtexec {shlex.quote(line)}")
    assert status == 0 and not saved()["warnings"], said

    (plan,) = installed.builds
    assert plan["flags"] == ["BF16", "FP16", "OBEY_PRECISION_CONSTRAINTS"]
    assert plan["pools"] == {"WORKSPACE": 1 << 30, "TACTIC_SHARED_MEMORY": 48 << 10}
    assert (plan["visible_gpus"], plan["max_aux_streams"]) == ("6", 0)
    assert plan["registered"] == [str(Path("p.so").resolve())]
    assert [end["dtype"] for end in plan["inputs"] + plan["outputs"]] == ["HALF", "HALF"]
    assert [step["precision"] for step in plan["steps"]] == ["FLOAT", "FLOAT", "HALF"]


@pytest.mark.parametrize("release", ["8.6.1", "10.16.0"])
def test_the_constraints_that_fix_prints_are_verified(stand_in, cli, model, release):
    status, said = cli(installed := stand_in(release), f"fix {model} --fp16 -o f.onnx")
    fix = saved()["fix"]
    assert (status, fix["status"], fix["older_flags_verified"]) == (0, "fixed", True), said
    assert "--layerPrecisions=square:fp32,root:fp32" in fix["older_flags"]
    assert fix["flags"] == (fix["older_flags"] if release == "8.6.1" else ["--stronglyTyped"])
    if release == "8.6.1":
        line = shlex.quote(shlex.join(fix["flags"]))
        status, said = cli(installed, f"fix f.onnx -i x.npy -o g.onnx --trtexec {line}")
        assert status == 0 and "NOT NEEDED" in said, said


def test_a_bundle_has_the_flags_that_its_fault_needs_under_its_own_names(stand_in, cli):
    text = """g (float[4] x) => (float[4] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        secret_1 = Softmax(d)  secret_2 = Exp(secret_1)  y = Neg(secret_2) }"""
    onnx.save(parse(text, 17), "m.onnx")
    installed = stand_in("8.6.1").plant(Fault(op="Softmax", precision="FLOAT"))
    line = "--fp16 --int8 --precisionConstraints=obey --layerPrecisions=secret_1:fp32,y:fp32"
    status, said = cli(installed, f"run m.onnx --bundle b --anonymize --trtexec='{line}'")
    assert status == 1 and "verified by running" in said, said
    assert not any(b"secret" in file.read_bytes() for file in Path("b").iterdir())
    flags = "--fp16 --precisionConstraints=obey --layerPrecisions=Softmax_2:fp32 --int8"
    assert f"trtexec --onnx=model.onnx {flags}" in Path("b/README.md").read_text()
