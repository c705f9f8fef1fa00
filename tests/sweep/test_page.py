"""A sweep's HTML page, and `show` on a sweep's file."""

import io
import json
import os
import re
import threading
from dataclasses import replace
from urllib.parse import unquote

import pytest
from rich.console import Console

from bisect_trt.cli.main import main
from bisect_trt.errors import InputError
from bisect_trt.sweep import page, record, reports
from tests.support import ROOT
from tests.sweep.support import entry, execute

STORED = ROOT / "tests/stored/sweeps/version-1.json"
MARKUP = '../"><script>\x1b\udcff'


def sweep_of(*entries):
    return record.assemble(entries, complete=True)


def linked(path):
    links = re.findall(r'href="(.*?)"', path.read_text())
    return [path.parent / unquote(link) for link in dict.fromkeys(links)]


def test_show_opens_a_stored_sweep_and_links_each_report(tmp_path, capsys):
    assert execute("show", STORED, "--html", tmp_path / "a: #1?.html") == 1
    assert "1 agree, 1 diverge" in capsys.readouterr().out
    worst, best = (file.read_text() for file in linked(tmp_path / "a: #1?.html"))
    assert ">DIVERGE<" in worst and ">AGREE<" in best


def test_the_warnings_of_rows_that_pass_are_told_once(tmp_path, capsys):
    def warned(verdict, model):
        row = entry(verdict, model=model)
        return replace(row, findings=replace(row.findings, warnings=("It was random.",)))

    sweep = sweep_of(warned("agree", "a"), warned("agree", "b"), warned("diverge", "c"))
    record.save(sweep, tmp_path / "s.json")
    execute("show", tmp_path / "s.json", "--html", tmp_path / "s.html")
    for shown in (capsys.readouterr().out, (tmp_path / "s.html").read_text()):
        assert "a and b: It was random." in shown and shown.count("It was random.") == 1


@pytest.mark.parametrize(("width", "first"), [(70, "Verdict"), (160, "Model")])
def test_a_narrow_table_keeps_names_whole(width, first):
    name, file = "encoders/" * 4 + "model_quantized.onnx", io.StringIO()
    rows = entry("fails", "n", model=name, op="DynamicQuantizeLinear"), entry("agree")
    reports.draw(sweep_of(*rows), Console(file=file, width=width))
    summary, table = file.getvalue().split("\n\n")[:2]
    assert summary.startswith("1 of 2 rows has a fault.")
    assert table.startswith(first) and name in table and "DynamicQuantizeLinear" in table


def test_a_flag_of_run_is_shown_its_place(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", ".", "--candidate", "onnxruntime"])
    assert "--flags=" in capsys.readouterr().err


def test_no_name_becomes_markup_or_a_path(tmp_path):
    rows = [entry("diverge", MARKUP, model=MARKUP + end, op=MARKUP) for end in "&<"]
    page.write(sweep_of(*rows, entry("error", model=MARKUP), entry("builds")), tmp_path / "s.html")
    pages = linked(tmp_path / "s.html")
    assert len(pages) == 3 and set(pages) == set((tmp_path / "s.reports").iterdir())
    for file in (tmp_path / "s.html", *pages):
        assert not re.search("<script|\x1b|agree", file.read_text(), re.IGNORECASE)


def test_only_our_own_reports_are_replaced_or_removed(tmp_path):
    path, folder = tmp_path / "s.html", tmp_path / "s.reports"
    page.write(sweep_of(entry("agree", model="old.onnx")), path)
    (old,) = linked(path)
    mine = [folder / "copy.html", folder / "mine-0123456789ab.html"]
    mine[0].write_text(old.read_text())
    mine[1].write_text("mine")
    page.write(sweep := sweep_of(entry("agree")), path)
    (new,) = linked(path)
    assert set(folder.iterdir()) == {new, *mine}

    new.unlink()
    new.symlink_to(mine[0])
    (tmp_path / "t.reports").write_text("mine")
    for taken in (path, mine[1], tmp_path / "t.html"):
        with pytest.raises(InputError, match="will not be replaced"):
            page.write(sweep, taken)
    assert "old.onnx" in mine[0].read_text() and mine[1].read_text() == "mine"


def test_a_page_in_a_pipe_holds_the_reports_itself(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    sweep = sweep_of(entry("diverge", MARKUP))
    (writer := threading.Thread(target=page.write, args=(sweep, pipe), daemon=True)).start()
    text = pipe.read_text()
    writer.join()
    assert "DIVERGE  It ends" in text and "<script" not in text and "href" not in text
    assert list(tmp_path.iterdir()) == [pipe]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sweep_version": 99}, "Upgrade"),
        ({"groups": [{"pattern": "", "rows": [7]}]}, "not a sweep's file"),
        ({"entries": 3}, "not a sweep's file"),
    ],
)
def test_show_refuses_a_sweep_that_it_cannot_read(tmp_path, change, message):
    (tmp_path / "s.json").write_text(json.dumps({**json.loads(STORED.read_text()), **change}))
    with pytest.raises(InputError, match=message):
        execute("show", tmp_path / "s.json")
