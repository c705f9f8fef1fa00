"""What fails a sweep: new faults, rows that were not checked, and rows that were only built."""

import dataclasses
import shutil
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

from bisect_trt.errors import InputError
from bisect_trt.sweep import gate, record, reports
from bisect_trt.sweep.compare import compared, missing
from bisect_trt.sweep.plan import read_plan
from tests.support import FIXTURES, parse
from tests.sweep.support import entry, execute

AGREES, BUILDS, WRONG = entry("agree"), entry("builds"), entry("diverge", "a")
UNSURE, REFUSED = entry("inconclusive"), entry("fails", "a")


@pytest.mark.parametrize(
    ("old", "now", "change", "status", "junit"),
    [
        (WRONG, WRONG, "unchanged", 0, "skipped"),
        (WRONG, AGREES, "fixed", 0, None),
        (entry("diverge", "a", "b"), WRONG, "changed", 0, "skipped"),
        (WRONG, entry("diverge", "renamed", file="2"), "changed", 0, "skipped"),
        (WRONG, entry("diverge", "b"), "new", 1, "failure"),
        (WRONG, entry("diverge", "b", "c", file="2"), "new", 1, "failure"),
        (WRONG, entry("diverge", "a", op="Tanh"), "new", 1, "failure"),
        (WRONG, REFUSED, "new", 1, "failure"),
        (AGREES, WRONG, "new", 1, "failure"),
        (UNSURE, WRONG, "new", 1, "failure"),
        (entry("diverge", "a", model="other.onnx"), WRONG, "added", 1, "failure"),
        (UNSURE, UNSURE, "unknown", 3, "error"),
        (WRONG, entry("error"), "unknown", 3, "error"),
        (WRONG, entry("diverge", "a", complete=False), "unchanged", 3, "error"),
        (BUILDS, BUILDS, "unchanged", 0, "system-out"),
        (BUILDS, entry("builds", complete=False), "unknown", 3, "error"),
        (WRONG, BUILDS, "unknown", 0, "system-out"),
        (AGREES, BUILDS, "unknown", 0, "system-out"),
        (REFUSED, BUILDS, "fixed", 0, "system-out"),
        (REFUSED, entry("fails", "a", build_only=True), "unchanged", 0, "skipped"),
        (BUILDS, WRONG, "new", 1, "failure"),
        (BUILDS, AGREES, "changed", 0, None),
    ],
)
def test_only_a_new_fault_fails_and_junit_says_the_same(old, now, change, status, junit):
    plain = record.assemble(compared([now], [old]), complete=True)
    sweep = dataclasses.replace(plain, fail_on="new")
    assert (sweep.entries[0].change, gate.exit_status(sweep)) == (change, status)
    suite = ElementTree.fromstring(reports.junit(sweep))[0]
    assert [child.tag for child in suite[0]] == [junit] * bool(junit)
    assert (int(suite.get("failures")), int(suite.get("errors"))) == (status == 1, status == 3)
    assert gate.exit_status(plain) == (1 if now.faulty else status)
    assert gate.exit_status(dataclasses.replace(sweep, complete=False)) == (status or 3)


def test_a_row_that_is_gone_is_named(tmp_path, capsys):
    gone = missing([AGREES.row], [AGREES, entry("agree", model="gone.onnx")])
    sweep = dataclasses.replace(record.assemble([AGREES], complete=True), missing=gone)
    record.save(sweep, tmp_path / "s.json")
    assert execute("show", tmp_path / "s.json") == 0
    assert "not in this one: gone.onnx" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fail-on", "new"], "needs an earlier sweep"),
        (["--fail-on", "new", "--compare", "./sweep.json"], "a second try"),
        (["--build-only", "--flags=--rtol 0.1"], "--rtol is about"),
        (["--html", "s.html", "--json", "s.reports"], "reports go"),
    ],
)
def test_flags_that_contradict_are_refused_at_once(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        execute("sweep", FIXTURES / "sign_flip", *flags)
    assert not list(tmp_path.iterdir())


def test_one_file_serves_a_full_sweep_and_one_that_only_builds(tmp_path):
    (tmp_path / "s.toml").write_text("flags = ['--atol', '1', '--no-tf32']\n[[model]]\npath = 'a'")
    plan = read_plan(tmp_path / "s.toml", [], [], ["--build-only"])
    assert plan.rows[0].flags == ("--no-tf32", "--build-only") and plan.left_out == ("--atol",)


def test_a_row_that_was_only_built_is_run_by_a_later_full_sweep(tmp_path, monkeypatch, capsys):
    """Neither the sweep's own file nor the journal gives the build for the run's answer."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Tanh(x) }"), "m.onnx")
    sweep = ("sweep", ".", "--flags=--candidate onnxruntime", "--junit=j.xml", "--html=s.html")
    assert execute(*sweep, "--build-only") == execute("show", "sweep.json") == 0
    for said in (capsys.readouterr().out, Path("j.xml").read_text(), Path("s.html").read_text()):
        assert "no values were compared" in " ".join(said.split()) and "agree" not in said.lower()

    assert execute(*sweep, "--compare", shutil.copy("sweep.json", "old.json"), "--fail-on=new") == 0
    saved = record.load(Path("sweep.json"))
    assert (saved.fail_on, saved.entries[0].verdict) == ("new", "agree")
