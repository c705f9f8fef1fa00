"""No saved file holds the --via command, or the words around trtexec."""

import dataclasses
import json
import sys

import onnx
import pytest

from bisect_trt.cli.saved import resume
from bisect_trt.core import findings
from bisect_trt.core.options import Request
from bisect_trt.errors import InputError
from bisect_trt.report.html.page import render
from bisect_trt.sweep import record
from bisect_trt.sweep.conduct import conduct
from bisect_trt.sweep.job import RowResult
from bisect_trt.sweep.plan import Plan, Row
from tests.support import ON_ORT, parse
from tests.sweep.support import entry, execute

VIA = "env PASSWORD=hunter2"
LINE = "docker run -e KEY=hunter2 image trtexec --onnx=m.onnx --noTF32 && login hunter2"


def test_a_sweep_and_its_rows_findings_say_only_that_they_were_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"), "m.onnx")
    flags = f"--flags={' '.join(ON_ORT)} --trtexec '{LINE}'"
    outputs = ("--html", "sweep.html", "--junit", "junit.xml")
    assert execute("sweep", ".", flags, "--via", VIA, "--python", sys.executable, *outputs) == 0
    written = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert len(written) == 5 and not [f for f in written if b"hunter2" in f.read_bytes()]

    (row,) = record.load(tmp_path / "sweep.json").entries
    assert row.row.flags == (*ON_ORT, "--trtexec=trtexec --noTF32", "--via=(not saved)")
    assert row.findings.flags[-2:] == ("--via=(not saved)", "--trtexec=(not saved)")
    findings.save(row.findings, tmp_path / "f.json")
    with pytest.raises(InputError, match="--via, which is never taken from a file"):
        resume(Request(tmp_path / "f.json", python=[sys.executable]))


def test_a_sweep_that_was_saved_with_them_resumes_and_is_written_without(tmp_path):
    flags = (f"--via={VIA}", "--trtexec", LINE)
    rows = [Row("m.onnx", flags=flags), Row("m.onnx", flags=(f"--trtexec={LINE} --noTF32 $A",))]
    old = entry("agree")
    found = dataclasses.replace(old.findings, flags=(f"--via={VIA}", f"--trtexec={LINE}"))
    entries = [dataclasses.replace(old, row=row, findings=found) for row in rows]
    record.save(record.assemble(entries, complete=True), path := tmp_path / "sweep.json")

    def unchanged(jobs):
        assert [job.earlier_stamp for job in jobs] == ["stamp", "stamp"]
        yield from ((job, RowResult("stamp", unchanged=True)) for job in jobs)

    conduct(Plan(tmp_path, tuple(rows)), unchanged, path, record.load(path), lambda entry: None)
    assert [each["change"] for each in json.loads(path.read_text())["entries"]] == ["unchanged"] * 2
    assert "hunter2" not in path.read_text() + render(findings.migrated(found))
    assert list(tmp_path.iterdir()) == [path]
