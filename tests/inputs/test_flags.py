from pathlib import Path

import pytest

from bisect_trt.errors import InputError
from bisect_trt.inputs.shapes import ShapeFlags, parse_shapes, read_profiles
from bisect_trt.inputs.trtexec import parse_trtexec

NAMES = ["x", "in:0"]


@pytest.mark.parametrize(
    "text", ["x:1x3,in:0:2", "x:[1,3] in:0:[2]", "x:[1, 3], 'in:0':2", "x:1X3,in*:2"]
)
def test_every_tools_shape_syntax_means_the_same(text):
    assert parse_shapes(text, NAMES) == [{"x": (1, 3), "in:0": (2,)}]


@pytest.mark.parametrize("low", [["x:1,x:8"], ["x:1", "x:8"]])
def test_naming_an_input_again_starts_another_profile(low):
    profiles = read_profiles(ShapeFlags(min=low, max=["x:4,x:16"]), NAMES)
    assert profiles == [{"x": ((1,), (4,), (4,))}, {"x": ((8,), (16,), (16,))}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (ShapeFlags(min=["x:8"], max=["x:4"]), "not in order"),
        (ShapeFlags(min=["y:1"]), "not an input"),
        (ShapeFlags(min=["x:-1x3"]), "Cannot read"),
        (ShapeFlags(min=["x:1,x:2"], max=["x:4"]), "different numbers"),
    ],
)
def test_bad_shapes_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        read_profiles(flags, NAMES)


def test_a_pasted_trtexec_line_is_honoured_or_listed():
    command = parse_trtexec(
        r"""$ C:\trt\trtexec.exe --onnx="my model.onnx" --fp16 --noTF32 \
        --minShapes=x:1x3 --memPoolSize=workspace:2G --builderOptimizationLevel 5 ^
        --loadInputs='in:0':C:\data\a.bin,x:b.bin --markDebug=t --verbose > log.txt""",
        Path("my model.onnx"),
    )
    assert command.options == {
        "fp16": True,
        "no_tf32": True,
        "min_shapes": ["x:1x3"],
        "workspace": "2G",
        "optimization_level": 5,
        "inputs": [r"in:0=C:\data\a.bin", "x=b.bin"],
    }
    assert command.unhonoured == ["--markDebug=t"]


@pytest.mark.parametrize("flag", ["--useDLACore=0"])
def test_flags_that_cannot_be_reproduced_are_refused(flag):
    with pytest.raises(InputError, match="cannot be reproduced"):
        parse_trtexec(f"trtexec {flag}", Path("m.onnx"))
