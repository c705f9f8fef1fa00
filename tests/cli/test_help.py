import re
import shlex

import pytest

from bisect_trt.cli.main import main, make_parser
from bisect_trt.core.options import FLAGS, flag_of, with_values_joined


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        make_parser().parse_args([*command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["run", "fix", "sweep", "show", "doctor"])
def test_each_command_has_examples_that_parse_and_breaks_no_flag(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "60")
    shown = help_of(capsys, command)
    examples = re.findall(r"^  bisect-trt (.*)", shown, re.MULTILINE)
    assert len(examples) > 1 and not re.search(r"\w-\n", shown) and "Exit status" in shown
    for example in examples:
        words = with_values_joined(shlex.split(example), ["--trtexec"])
        assert words[0] == command and make_parser().parse_args(words).execute


def test_fix_lists_every_flag_but_the_one_that_it_refuses(capsys, monkeypatch):
    listed = set(re.findall(r"--[\w-]+", help_of(capsys, "fix")))
    assert set(map(flag_of, FLAGS)) - listed == {"--build-only"}
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["fix", "m.onnx", "--build-only", "-o", "f.onnx"]) == 2
    assert "give --allow-unverified" in capsys.readouterr().err
