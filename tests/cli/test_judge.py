import json

import pytest

from tests.support import FIXTURES, ON_ORT

JUDGES = "def lenient(name, expected, actual): return True\ndef broken(*_): return 1 / 0\nn = 1\n"


@pytest.fixture
def run(command, tmp_path):
    (tmp_path / "mine.py").write_text(JUDGES)
    folder = FIXTURES / "sign_flip"
    given = folder / "model.onnx", "--input", folder / "bug.npy"
    return lambda judge: command("run", *given, *ON_ORT, "--judge", judge)


def test_a_judge_decides_and_is_never_taken_from_saved_findings(run, command, tmp_path):
    result = run("mine:lenient")
    assert result.status == 0 and result.json["reach"]["by_criterion"]
    again = command("fix", next(tmp_path.glob("*.findings.json")), "-o", "fixed.onnx")
    assert again.status == 2 and "--judge, which is never taken from a file" in again.err


@pytest.mark.parametrize(
    ("judge", "said"),
    [
        ("mine", "names no function"),
        ("absent:lenient", "No module named 'absent'"),
        ("mine.py:n", "is not a function"),
        ("mine:broken", "ZeroDivisionError"),
    ],
)
def test_a_bad_judge_is_told_plainly(run, judge, said):
    result = run(judge)
    assert result.status == 2 and said in " ".join(result.err.split())


def test_a_sweep_takes_a_judge_from_the_command_line_only(command, tmp_path):
    (tmp_path / "mine.py").write_text(JUDGES)
    (tmp_path / "plans").mkdir()
    model = f"[[model]]\npath = {json.dumps(str(FIXTURES / 'sign_flip' / 'model.onnx'))}\n"
    (plan := tmp_path / "plans" / "sweep.toml").write_text(f"flags = {list(ON_ORT)}\n{model}")
    assert command("sweep", plan, "--judge", "mine:lenient").status == 0
    plan.write_text(f"flags = ['--judge', 'mine:lenient']\n{model}")
    refused = command("sweep", plan)
    assert refused.status == 2 and "never taken from a file" in " ".join(refused.err.split())
