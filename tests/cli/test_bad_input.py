import numpy as np
import pytest

from tests.support import FIXTURES, ON_ORT

MODEL, SAMPLE = FIXTURES / "sign_flip/model.onnx", FIXTURES / "sign_flip/bug.npy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "Cannot read the model"),
        (["half.onnx"], "truncated"),
        ([MODEL, "--input", "absent.npy"], "Cannot read absent.npy"),
        ([MODEL, "--input", "half.npy"], "truncated"),
        ([MODEL, "--input", "small.npy"], "takes 2x6x16, but small.npy holds 3x3"),
        ([MODEL, "--input", f"y={SAMPLE}"], "no input 'y'"),
        ([MODEL, "--min-shapes", "x=1"], "Cannot read the shapes"),
        ([MODEL, "--trtexec", "--int8"], "cannot be reproduced"),
        ([MODEL, "--json", "small.npy"], "will not be replaced"),
        ([MODEL, "--bundle", "."], "never overwrites"),
        ([MODEL, "--python", "absent"], "Cannot start absent"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, tmp_path, arguments, message):
    (tmp_path / "half.onnx").write_bytes(MODEL.read_bytes()[:500])
    (tmp_path / "half.npy").write_bytes(SAMPLE.read_bytes()[:300])
    np.save(tmp_path / "small.npy", np.zeros((3, 3), np.float32))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    result = command("run", *arguments, *ON_ORT)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
