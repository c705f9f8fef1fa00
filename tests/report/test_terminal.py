import dataclasses
import io
import re

import numpy as np
import pytest
from rich.console import Console

from bisect_trt.core import findings
from bisect_trt.core.experiment import Span
from bisect_trt.core.findings import Covered, Findings, Fix, Fusion, Measurement
from bisect_trt.report.html.page import render
from bisect_trt.report.repeats import next_steps, said_once
from bisect_trt.report.terminal import as_text, draw
from tests.simulation.harness import simulate
from tests.support import ROOT, TamperedEngine, parse

STORED = findings.load(ROOT / "tests/stored/format-1-fusion.json")
BLOCK = "/model/decoder/layers.11/self_attn"


def drawn(found, width=100, **style):
    file = io.StringIO()
    draw(found, Console(file=file, width=width, **style), "model.findings.json")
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
    crowded = dataclasses.replace(
        decoder, covered=covered, notes=tuple(f"Note {c}." for c in "abcdefghi")
    )
    shown = drawn(dataclasses.replace(crowded, warnings=("Beware a.", "Beware b.", "Beware c.")))
    assert len(shown.splitlines()) <= 24 and shown.count("Beware") == 3
    assert f"and {40 - shown.count('.npz')} more, under `covered`" in shown
    assert f"and {9 - len(re.findall('Note [a-i]', shown))} more, under `notes`" in shown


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
    assert re.findall("(nan|off|unsure|fine) ", shown) == ["nan", "off", "unsure", "fine"]


def test_no_row_of_a_finding_is_dropped_in_silence():
    errors = tuple(Measurement(f"{n}" * 40, "values", 1.0) for n in range(9))
    layers = (*((f"n{n}",) for n in range(8)), ("mean",))
    many = {"output_errors": errors, "path": errors, "fusion": (Fusion("yours", layers),)}
    shown = " ".join(drawn(with_finding(**many, kind="tactic", message="Why. " * 99)).split())
    assert "and 6 more, all wrong, under `output_errors`" in shown
    assert "[mean] and 4 more, under `fusion`" in shown
    assert "> 7 more, under `path`" in shown and "more under `message`" in shown
    suspects = Findings("inconclusive", suspects=tuple("abcdefgh"), unlisted_suspects=2)
    assert "10 nodes, from a on: the first 8 are under `suspects`" in drawn(suspects)


def test_the_fusion_table_tells_a_shared_module_once_and_first():
    names = [f"{BLOCK}/{name}" for name in ("MatMul", "Softmax", "v_proj/Add")]
    wrong = Fusion("your engine (wrong)", (tuple(names),))
    right = Fusion("the --good model (right)", tuple((name,) for name in names))
    wide, narrow = (drawn(with_finding(fusion=(wrong, right)), width) for width in (110, 60))
    assert wide.count(BLOCK) == 1 and f"with nodes under {BLOCK}/\n" in wide
    assert "[MatMul + Softmax + v_proj/Add]  [MatMul]\n" in wide
    assert "v_proj/Add]\n         the --good model (right)\n" in narrow
    stray = dataclasses.replace(wrong, layers=(tuple(names), ("Cast",)))
    assert drawn(with_finding(fusion=(stray, right))).count(BLOCK) == 6


@pytest.mark.parametrize("width", [20, 50, 80])
def test_nothing_that_is_pasted_is_broken_across_lines(width):
    name, path = f"{BLOCK}{BLOCK}/Add", "/my models/a long folder name/and another/fixed.onnx"
    flags = ("--stronglyTyped", "--minShapes=x:1x3x224x224", "--maxShapes=x:8x3x224x224")
    pasted = ["`bisect-trt fix --fp16 --split`", "--max-error 0.01", "--bundle DIR", "'my input'"]
    found = with_finding(
        nodes=(dataclasses.replace(STORED.findings[0].nodes[0], name=name),),
        output_errors=(Measurement(f"{name}_output_0", "values", 1.0),),
        next_step=" or else ".join(pasted),
    )
    shown = drawn(dataclasses.replace(found, summary=f"{name} is wrong."), width)
    assert shown.count(name) == 3 and all(part in shown for part in pasted)
    shown = drawn(dataclasses.replace(found, fix=Fix("fixed", "", path=path, flags=flags)), width)
    assert path in shown and " ".join(flags) in shown


@pytest.mark.parametrize("status", ["fixed", "not fixed", "unverified"])
def test_the_outcome_of_a_fix_comes_before_the_diagnosis(status):
    found = dataclasses.replace(STORED, fix=Fix(status, "So it is."))
    shown = as_text(found)
    assert shown.startswith(f"{status.upper()}  So it is.")
    assert "before any change:\nDIVERGE  9 nodes" in shown
    assert re.search(f"<h1>.*{status.upper()}.*</h1>.*DIVERGE", render(found), re.DOTALL)
    assert "AGREE" not in as_text(Findings("agree", fix=Fix("not needed", "It is right.")))


def test_alike_warnings_are_given_once():
    tensors = [f"The engine gets /block.{n}/Add wrong." for n in range(3)]
    assert said_once([*tensors, "Other."], "warnings") == [
        f"{tensors[0]} The same goes for /block.1/Add and /block.2/Add.",
        "Other.",
    ]
    overflows = [f"n{n} reaches {n}.2e+05; FP16 ends at 65504." for n in range(1, 8)]
    shown = as_text(Findings("agree", warnings=tuple(overflows)))
    assert shown.count("FP16") == 1 and "6 more like this are under `warnings`" in shown
    for unlike in (["t1 is wrong.", "t1 is right."], ["t1 is 5% off.", "t1 is 90% off."]):
        assert said_once(unlike, "warnings") == unlike


def test_a_next_step_that_faults_share_is_given_once():
    steps = ["Add a. Then report it.", "Add b. Then report it.", "Add a. Then report it."]
    assert next_steps(steps) == [steps[0], "Add b.", "The same as for fault 1."]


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
