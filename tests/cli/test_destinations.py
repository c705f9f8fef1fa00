"""Outputs that are links, pipes and terminals, and errors of our own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import onnx
import pytest

from bisect_trt.api.run import Result
from bisect_trt.bundle.write import check_bundle_folder
from bisect_trt.cli import session
from bisect_trt.cli.destination import reserve
from bisect_trt.cli.main import main
from bisect_trt.core import findings
from bisect_trt.core.findings import Findings
from bisect_trt.errors import InputError
from bisect_trt.sweep import job, record
from tests.support import FIXTURES, ON_ORT, ROOT, environment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses links and pipes")
STORED = ROOT / "tests/stored/format-1-picture.json"
FOUND = Result(**vars(findings.load(STORED)))


@pytest.fixture(autouse=True)
def here(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def search(monkeypatch, then=lambda: None):
    """In place of the search: three steps that end in agreement."""

    def investigate(request, record, *_, **__):
        agreed = Findings("agree", summary="All is well.")
        with record.under_way():
            for step in "abc":
                record.step(step)
            then()
        monkeypatch.setattr(record, "findings", lambda: agreed)

    monkeypatch.setattr(session, "investigate", investigate)


def pipe(name):
    """Returns the function that gives all that was written to it."""
    os.mkfifo(name)
    read = []
    reader = threading.Thread(target=lambda: read.append(Path(name).read_bytes()), daemon=True)
    reader.start()
    return lambda: reader.join(20) or read[0]


def test_links_stay_and_what_they_name_is_written():
    os.mkdir("far")
    names = ["r.html", "r.json", "r.neighbourhood.onnx"]
    for name in names:
        os.symlink(f"far/{name}", name)
    for _ in ("dangling", "ours"):
        FOUND.save("r.json")
        FOUND.save_html("r.html")
        assert all(map(os.path.islink, names)) and sorted(os.listdir("far")) == names
    assert findings.load(Path("far/r.json")).summary == FOUND.summary

    os.chmod("far/r.json", 0o600)
    Result("agree").save("r.json")
    Result("agree").save_html("r.html")
    assert all(map(os.path.islink, names)) and sorted(os.listdir("far")) == names[:2]
    assert os.stat("r.json").st_mode & 0o777 == 0o600


def test_a_link_to_another_file_or_to_itself_is_refused():
    Path("mine").write_text("mine")
    os.symlink("mine", "link")
    os.symlink("loop", "loop")
    for name in ("link", "loop"):
        for flag in ("--json", "--html"):
            assert main(["run", "m.onnx", flag, name]) == 2
        assert main(["fix", "m.onnx", "-o", name]) == 2
    assert os.readlink("loop") == "loop" and Path("link").read_text() == "mine"


def test_a_refused_run_leaves_dangling_links_as_they_were():
    os.symlink("a", "r.json")
    os.symlink("b", "r.findings.log")
    destination = reserve(Path("m.onnx"), Path("r.json"))
    assert destination.log == Path("r-2.findings.log")
    destination.tidy()
    assert sorted(os.listdir()) == ["r.findings.log", "r.json"]


def test_pipes_get_one_document_each_and_nothing_beside_them(monkeypatch):
    search(monkeypatch)
    saved, page = pipe("saved"), pipe("page")
    os.symlink("saved", "link")
    assert main(["run", "m.onnx", "--json", "link", "--html", "page"]) == 0
    assert json.loads(saved())["complete"] and page().count(b"<body") == 1
    assert sorted(os.listdir()) == ["link", "page", "saved"] and Path("link").is_fifo()


def test_a_terminal_is_written_to():
    ours, theirs = os.openpty()
    os.symlink(os.ttyname(theirs), "terminal")
    Result("agree").save("terminal")
    assert b'"verdict": "agree"' in os.read(ours, 4096) and Path("terminal").is_char_device()
    os.close(ours)
    os.close(theirs)


def test_our_own_output_holds_only_the_json_and_a_pipe_gets_the_fixed_model():
    Path("out").write_text("earlier\n")
    os.symlink("out", "link")
    fixed, folder = pipe("fixed"), FIXTURES / "sign_flip"
    command = ["fix", folder / "model.onnx", "--input", folder / "bug.npy", *ON_ORT, "-o", "fixed"]
    with open("out", "a") as out:
        status = subprocess.call(
            [sys.executable, "-m", "bisect_trt", *command, "--json", "link"],
            stdout=out,
            stderr=out,
            env=environment(),
        )
    fix = json.loads(Path("out").read_text().removeprefix("earlier\n"))["fix"]
    assert (status, fix["status"], fix["path"]) == (0, "fixed", "fixed")
    onnx.checker.check_model(fixed())
    assert sorted(os.listdir()) == ["fixed", "link", "out"]


def test_two_outputs_in_one_place_are_refused(capsys):
    os.symlink("a", "b")
    assert main(["run", "m.onnx", "--json", "a", "--bundle", "b"]) == 2
    assert "both lead to a" in capsys.readouterr().err and os.listdir() == ["b"]


@pytest.mark.parametrize("error", [IndexError("two\nlines"), SystemExit(1)])
def test_an_error_of_ours_gives_status_3_and_incomplete_findings(monkeypatch, capsys, error):
    def fail():
        assert not findings.load(Path("m.findings.json")).complete
        raise error

    search(monkeypatch, fail)
    assert main(["run", "m.onnx"]) == 3
    (line,) = (t for t in capsys.readouterr().err.splitlines() if "builds done" not in t)
    assert line.startswith(
        f"bisect-trt: This is a bug in bisect-trt, not in your model ({type(error).__name__}"
    )
    assert "in fail" in Path(line.split()[-1]).read_text()
    saved = findings.load(Path("m.findings.json"))
    assert (saved.verdict, saved.complete) == ("inconclusive", False)


def test_a_sweep_gives_an_error_of_ours_a_row_and_writes_pipes_once(monkeypatch):
    monkeypatch.setattr(job, "files_read", lambda *_: 1 / 0)
    Path("a.onnx").touch()
    Path("b.onnx").touch()
    saved, junit = pipe("saved"), pipe("junit")
    assert main(["sweep", ".", "--json", "saved", "--junit", "junit"]) == 3
    entries = findings.decode(record.Sweep, json.loads(saved()), "").entries
    assert [(e.verdict, "a bug in bisect-trt" in e.summary) for e in entries] == [
        ("error", True)
    ] * 2
    assert b'errors="2"' in junit()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("file/b", "Not a directory"),
        ("b" * 300, "too long"),
        ("absent/b", "does not exist"),
        ("astray", "does not exist"),
        ("pipe", "never overwrites"),
        ("loop", "Cannot write"),
    ],
    ids=lambda text: text[:10],
)
def test_a_bundle_folder_that_cannot_be_written_is_refused(name, message):
    Path("file").touch()
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    os.symlink("absent/b", "astray")
    with pytest.raises(InputError, match=message):
        check_bundle_folder(Path(name), anonymous=False)


def test_trying_a_bundle_folder_leaves_no_trace():
    os.mkdir("empty")
    os.symlink("empty", "link")
    os.symlink("absent", "dangling")
    for name in ("new", "empty", "link", "dangling"):
        check_bundle_folder(Path(name), anonymous=False)
    assert sorted(os.listdir()) == ["dangling", "empty", "link"] and not os.listdir("empty")
