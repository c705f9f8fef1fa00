import json

import jsonschema
import numpy as np
import onnx
import pytest

from fixtures.faults import REVERSED_NORM
from tests.support import FIXTURES, ON_ORT, ROOT, patched_python

SIGN_FLIP = FIXTURES / "sign_flip"


def test_a_real_optimiser_fault_is_named_proven_and_drawn_again_by_show(run_fixture, command):
    result = run_fixture("sign_flip", *ON_ORT)
    assert (result.status, result.json["verdict"], result.named) == (1, "diverge", [REVERSED_NORM])
    assert (result.finding["kind"], result.finding["proven"]) == ("fusion", True)
    assert result.finding["hidden_by"][0].removesuffix("_out") in REVERSED_NORM[:-1]
    jsonschema.validate(
        result.json, json.loads((ROOT / "bisect_trt/findings.schema.json").read_text())
    )
    lines = result.out.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 80
    assert "\x1b" not in result.out + result.err and " could be at fault" in result.err

    shown = command("show", "model.findings.json")
    assert (shown.status, shown.text.split("Saved")[0]) == (1, result.text.split("Saved")[0])


@pytest.mark.parametrize(
    ("name", "builds"), [("healthy_half", 2), ("healthy_mask", 1), ("group_norm", 1)]
)
def test_a_healthy_model_takes_one_build_and_one_more_for_its_stretches(run_fixture, name, builds):
    result = run_fixture(name, *ON_ORT)
    assert (result.status, result.json["verdict"]) == (0, "agree")
    assert result.json["cost"]["builds"] == builds == 1 + bool(result.json["reach"]["stretches"])
    assert "Feed 'x'" in result.text and "bug.npy (x:2x" in result.text


def test_random_input_is_said_to_be_weak_evidence_and_no_findings_are_overwritten(
    command, tmp_path
):
    for _ in range(2):
        result = command("run", FIXTURES / "group_norm/model.onnx", *ON_ORT)
        assert "only on real data" in result.text
    assert sorted(p.name for p in tmp_path.glob("model*")) == [
        "model-2.findings.json",
        "model.findings.json",
    ]


def test_a_spent_budget_reports_the_suspects_left(run_fixture):
    result = run_fixture("sign_flip", *ON_ORT, "--max-builds", "2")
    assert (result.status, result.json["findings"], result.json["complete"]) == (3, [], False)
    assert set(REVERSED_NORM) <= set(result.json["suspects"]) and "--max-builds" in result.text


def test_a_tolerance_tighter_than_rounding_blames_no_node(run_fixture):
    result = run_fixture("healthy_half", *ON_ORT, "--atol", "1e-7")
    assert (result.status, result.named) == (1, [[]])
    assert "healthy rounding alone" in result.text


def test_a_loose_tolerance_overrides_the_envelope_with_a_warning(run_fixture):
    result = run_fixture("sign_flip", *ON_ORT, "--atol", "100")
    assert result.status == 0 and "more than rounding explains" in result.text


def test_agreement_is_withheld_when_a_flag_that_changes_numbers_is_not_honoured(run_fixture):
    result = run_fixture(
        "healthy_mask", *ON_ORT, "--trtexec", "trtexec --verbose --tacticSources=-CUBLAS"
    )
    assert result.status == 3 and "--tacticSources=-CUBLAS" in result.text
    assert "--verbose" not in result.text


def test_expected_outputs_tell_an_export_bug_from_an_engine_bug(run_fixture, tmp_path):
    np.save(tmp_path / "torch.npy", np.zeros((2, 8, 8, 8), np.float32))
    result = run_fixture("group_norm", *ON_ORT, "--expected", "torch.npy")
    assert (result.status, result.finding["kind"], result.named) == (1, "export", [[]])


def test_a_folder_of_samples_is_run_on_one_engine(command, tmp_path):
    (tmp_path / "samples").mkdir()
    value = np.load(FIXTURES / "square_overflow/bug.npy")
    for index in range(4):
        np.save(tmp_path / f"samples/{index}.npy", value if index == 2 else value.clip(-2, 2))
    hook = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
    python = patched_python(tmp_path / "python", hook)
    model = onnx.load(FIXTURES / "square_overflow/model.onnx")
    model.graph.output.append(onnx.helper.make_tensor_value_info("square_out", 10, None))
    onnx.save(model, tmp_path / "m.onnx")
    result = command("run", "m.onnx", "--input", "samples", *ON_ORT, "--python", python)
    assert "1 of 4 samples is wrong: 2.npy." in result.json["notes"]
    assert [e["step"] for e in result.json["experiments"]].count("reproduce") == 1
    assert (result.finding["kind"], result.named) == ("precision", [["square"]])


def test_names_from_a_model_stay_text(command, tmp_path):
    model = onnx.load(SIGN_FLIP / "model.onnx")
    next(n for n in model.graph.node if n.name == "mean").name = "[red]\x1b]0;x\x07:smile:\u202e"
    onnx.save(model, tmp_path / "-$(m).onnx")
    result = command("run", "./-$(m).onnx", *ON_ORT, FORCE_COLOR="1", NO_COLOR="1")
    assert r"[red]\x1b]0;x\x07:smile:\u202e" in result.out and "\x07" not in result.out
    assert "\x1b[31m" not in result.out and "\x1b[1;31m" not in result.out
    assert (tmp_path / "__m_.findings.json").exists()


def test_two_interpreters_give_a_table_of_versions(run_fixture, tmp_path):
    fix = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
    new, old = (
        patched_python(tmp_path / "new", fix, "9.1"),
        patched_python(tmp_path / "old", "", "9.0"),
    )
    result = run_fixture("sign_flip", *ON_ORT, "--python", new, "--python", old)
    assert [(v["minimal"], v["whole"]) for v in result.finding["versions"]] == [
        ("right",) * 2,
        ("wrong",) * 2,
    ]
    assert "Wrong in 9.0, right in 9.1: upgrade." in result.text


def test_agreement_needs_every_interpreter_to_agree(run_fixture, tmp_path):
    unfit = patched_python(tmp_path / "unfit", "raise RuntimeError('driver mismatch')")
    fine = patched_python(tmp_path / "fine")
    result = run_fixture("healthy_mask", *ON_ORT, "--python", unfit, "--python", fine)
    assert result.status == 3 and "driver mismatch" in result.text


def test_doctor_runs_a_tiny_model_and_says_what_is_missing(command):
    result = command("doctor")
    assert "ONNX Runtime on the CPU" in result.text and "runs a tiny model correctly" in result.text
    assert result.status == (3 if "FAIL" in result.out else 0)
    assert all(line.startswith(("ok ", "note ", "FAIL ")) for line in result.out.splitlines())


def test_doctor_finds_the_two_onnxruntime_packages_clashing(command, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (info := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: 1.0\n")
    result = command("doctor", PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert result.status == 3 and "overwrite each other's files" in result.text
