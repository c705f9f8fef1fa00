import dataclasses
import io
import re

import numpy as np
import pytest

from bisect_trt import findings
from bisect_trt.experiment import Span
from bisect_trt.findings import Covered, Findings, Fusion, Measurement
from bisect_trt.report.console import TrimmingConsole
from bisect_trt.report.html.page import render
from bisect_trt.report.terminal import as_text, draw
from tests.simulation.harness import simulate
from tests.support import ROOT, TamperedEngine, parse

STORED = findings.load(ROOT / "tests/stored/format-1-fusion.json")
BLOCK = "/model/decoder/layers.11/self_attn"


def drawn(found, width=100, **style):
    file = io.StringIO()
    draw(found, TrimmingConsole(file=file, width=width, **style), "model.findings.json")
    return file.getvalue()


def with_finding(**changes):
    return dataclasses.replace(
        STORED, findings=(dataclasses.replace(STORED.findings[0], **changes),)
    )


@pytest.fixture(scope="module")
def decoder():
    """An agreement on 50 cached tensors, under a profile."""
    inputs = ", ".join(f"float[batch,past,2] past_{n}" for n in range(50))
    outputs = ", ".join(f"float[] present_{n}" for n in range(50))
    nodes = " ".join(f"present_{n} = Concat<axis=1>(past_{n}, x)" for n in range(50))
    model = parse(f"g (float[batch,seq,2] x, {inputs}) => ({outputs}) {{ {nodes} }}")
    past = Span(((1, 1, 2), (2, 12, 2), (4, 20, 2)))
    spans = {"x": Span(((1, 1, 2), (2, 6, 2), (4, 8, 2))), **{f"past_{n}": past for n in range(50)}}
    feeds = {n: np.ones((1, *span.shapes[1][1:]), np.float32) for n, span in spans.items()}
    return simulate(model, feeds, TamperedEngine(), profiles=(spans,))


@pytest.mark.parametrize("width", [80, 100])
def test_an_agreement_fits_one_screen_and_says_what_it_leaves_out(decoder, width):
    shown = drawn(decoder, width)
    rows = len(re.findall(r"present_\d+ .* right", shown))
    assert len(shown.splitlines()) <= 24 and "sample (batch=1, seq=6, past=12)" in shown
    assert f"and {50 - rows} more, all right, under `outputs` in the JSON" in shown
    assert "at max, copies and distinct rows (batch=4, seq=8, past=20)" in shown
    assert "Feed 'x' and 'past_*' as contiguous float32." in shown


def test_rows_give_way_to_warnings_and_many_sizes(decoder):
    covered = tuple(Covered(f"{n}.npz", f"past={n}", ("x repeated",)) for n in range(40))
    crowded = dataclasses.replace(decoder, covered=covered, notes=("Note.",) * 9)
    shown = drawn(dataclasses.replace(crowded, warnings=("Beware.",) * 3))
    assert len(shown.splitlines()) <= 24 and shown.count("Beware.") == 3
    assert f"and {40 - shown.count('.npz')} more, under `covered`" in shown
    assert f"and {9 - shown.count('Note.')} more, under `notes`" in shown


def test_the_json_and_the_page_keep_what_the_screen_leaves_out(decoder):
    page = render(decoder)
    assert len(decoder.checklist) == 101 and "past_49:1x12x2" in decoder.covers[0]
    for part in ("batch=1, seq=6, past=12", "past_49:1x12x2", ">present_49<", "Feed 'past_49'"):
        assert part in page
    many = tuple(Measurement(f"t{n}", "right", 0.0) for n in range(230))
    assert "and 30 more, under `outputs`" in render(Findings("agree", outputs=many))


def test_the_worst_output_comes_first():
    rows = [("fine", "right", 0.5), ("unsure", "unjudged", 0.1), ("off", "values", 0.01)]
    outputs = tuple(Measurement(*row) for row in (*rows, ("nan", "values", None)))
    shown = drawn(Findings("inconclusive", outputs=outputs))
    assert re.findall("nan|off|unsure|fine", shown) == ["nan", "off", "unsure", "fine"]


def test_no_row_of_a_finding_is_dropped_in_silence():
    errors = tuple(Measurement(f"{n}" * 40, "values", 1.0) for n in range(9))
    layers = (*((f"n{n}",) for n in range(8)), ("mean",))
    many = {"output_errors": errors, "path": errors, "fusion": (Fusion("yours", layers),)}
    shown = " ".join(drawn(with_finding(**many, kind="tactic", message="Why. " * 99)).split())
    assert "and 6 more, all wrong, under `output_errors`" in shown
    assert "[mean] and 4 more, under `fusion`" in shown
    assert "> 7 more, under `path`" in shown and "more under `message`" in shown
    suspects = Findings("inconclusive", suspects=tuple("abcdefgh"), unlisted_suspects=2)
    assert "10 nodes, from a on: the first 8 under `suspects`" in drawn(suspects)


def test_the_fusion_table_tells_a_common_prefix_once():
    names = [f"{BLOCK}/{name}" for name in ("MatMul", "Softmax", "v_proj/Add")]
    wrong = Fusion("your engine (wrong)", (tuple(names), ("Cast",)))
    right = Fusion(f"with {names[0]}_out marked (right)", tuple((name,) for name in names))
    wide, narrow = (drawn(with_finding(fusion=(wrong, right)), width) for width in (100, 60))
    assert "[.../MatMul + .../Softmax + .../v_proj/Add]  [.../MatMul]\n" in wide
    assert wide.count(BLOCK) == 1 and f"... is {BLOCK}\n" in wide
    assert "[Cast]\n         with .../MatMul_out marked (right)\n" in narrow


@pytest.mark.parametrize("colour", [False, True])
def test_no_line_ends_in_a_space(decoder, colour):
    for found in (STORED, decoder):
        shown = drawn(found, 70, force_terminal=colour, _environ={"TERM": "xterm"})
        assert ("\x1b" in shown) == colour and " \n" not in re.sub("\x1b.*?m", "", shown)


def test_of_many_findings_the_later_ones_get_a_line_each():
    (finding,) = STORED.findings
    nodes = (dataclasses.replace(finding.nodes[0], scope="head", source="net.py:7"),)
    many = [dataclasses.replace(finding, summary=f"Fault {n}.", nodes=nodes) for n in range(1, 21)]
    few, all_of_them = (
        as_text(dataclasses.replace(STORED, findings=tuple(many[:count]))) for count in (5, 20)
    )
    assert len(all_of_them.splitlines()) - len(few.splitlines()) == 15
    assert "20. Fault 20. (fusion, proven; in head, net.py:7)" in all_of_them
