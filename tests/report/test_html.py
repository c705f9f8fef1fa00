"""The HTML report and the model for Netron, from real runs, and in a real browser."""

import dataclasses
import os
import shutil
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

from bisect_trt.core import findings
from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.explain.pictures import illustrate
from bisect_trt.report.files import write_html
from bisect_trt.report.html.page import render
from tests.simulation import scenarios
from tests.simulation.engine import SimulatedEngine
from tests.simulation.harness import simulate
from tests.simulation.networks import Network
from tests.simulation.rules import Rule
from tests.support import ON_ORT, ROOT, TamperedEngine, parse, swapping

HOSTILE = '</title></svg><script>alert(1)</script><img src=x onerror="alert(1)">\x1b[2J'


def illustrated(model, feeds, engine):
    return simulate(
        model, feeds, engine, afterwards=lambda _, __, record: illustrate(record, thorough=True)
    )


@pytest.fixture(scope="module")
def triggered():
    scenario = scenarios.make("triggered", 100)
    network = scenario.network
    return illustrated(network.model(scenario.outputs), {"x": network.input}, scenario.engine())


@pytest.fixture(scope="module")
def hostile():
    model = parse("g (float[2,3,4,5] x) => (float[] y) { a = Neg(x)  b = Tanh(a)  y = Neg(b) }")
    model.graph.node[1].name = HOSTILE
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = HOSTILE + "!"
    x = np.zeros((2, 3, 4, 5), np.float32)
    x[1, 2, 0, 4] = 3
    return illustrated(model, {"x": x}, swapping(HOSTILE, "Identity"))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        return [attributes["aria-label"] for name, attributes in self.tags if name == "svg"]


def test_run_and_show_write_the_same_pictures(run_fixture, command, tmp_path):
    run_fixture("sign_flip", *ON_ORT, "--json", "f.json", "--html", "report.html")
    command("show", "f.json", "--html", "again.html")
    html = (tmp_path / "report.html").read_text()
    assert html == (tmp_path / "again.html").read_text()
    assert [title.split()[0] for title in Page(html).pictures()] == (
        ["Error", "The", "By", "By", "Expected"]
    )
    assert "wrong: bias_out" in Page(html).text

    model = onnx.load(tmp_path / "report.neighbourhood.onnx")
    onnx.checker.check_model(model, full_check=True)
    culprits = [node for node in model.graph.node if node.name.startswith("CULPRIT ")]
    assert len(culprits) == 9 < len(model.graph.node) and not model.graph.initializer
    assert "error: " in culprits[-1].doc_string
    labelled = [value.name for value in model.graph.output if "CULPRIT" in value.name]
    assert labelled == [node.output[0] for node in culprits]
    assert labelled[-1] == "bias_out ← CULPRIT, error 2"


def test_a_file_that_is_not_our_report_is_never_replaced(run_fixture, tmp_path):
    (tmp_path / "mine.html").write_text("<p>mine")
    result = run_fixture("sign_flip", *ON_ORT, "--html", "mine.html")
    assert result.status == 2 and (tmp_path / "mine.html").read_text() == "<p>mine"


def test_the_wrong_engine_stands_beside_the_right_one(triggered):
    graphs = [title for title in Page(render(triggered)).pictures() if "graph" in title]
    assert ["(wrong)" in graphs[0], "(right)" in graphs[1]] == [True, True]
    (finding,) = triggered.findings
    wrong, right = finding.picture.layers
    trigger = finding.triggered_by[0].replace("t", "n")
    assert trigger in right.without and not wrong.without
    assert not set(right.without) & {name for layer in right.layers for name in layer}


def test_of_one_fault_in_many_places_the_first_is_drawn_with_its_neighbours():
    blocks = (
        f"a{i} = Abs(t{i})  b{i} = Sin(a{i})  c{i} = Neg(b{i})  t{i + 1} = Erf(c{i})"
        for i in range(20)
    )
    model = parse(f"g (float[3] t0) => (float[3] t20) {{ {'  '.join(blocks)} }}")

    def refuse(node, build):
        sines = {n.name: "no" for n in build.model.graph.node if n.op_type == "Sin"}
        return sines and Outcome(Status.PARSE_ERROR, stage="parse", named_nodes=sines)

    found = illustrated(model, {"t0": np.ones(3, np.float32)}, TamperedEngine(refuse))
    drawn = [node.name for node in found.findings[0].picture.nodes]
    assert drawn == ["a0", "b0", "c0", "t1", "a1"]
    assert "19 more of its nodes lie elsewhere" in Page(render(found)).text


def test_the_heat_maps_show_the_one_wrong_element(hostile):
    by_channel, by_position = hostile.findings[0].picture.heat
    assert np.argwhere(by_channel.cells).tolist() == [[1, 2]]
    assert np.argwhere(by_position.cells).tolist() == [[0, 4]]


def test_names_stay_text(hostile):
    page = Page(render(hostile))
    assert not {"script", "img"} & {name for name, _ in page.tags}
    assert "<script>alert(1)</script>" in page.text and "\x1b" not in page.text


def test_the_page_does_not_grow_with_the_model():
    network = Network(np.random.default_rng(0), [[-1]])
    for index in range(1, 2500):
        network.add([index - 1], None if index % 50 == 0 else "Neg")
    engine = SimulatedEngine([Rule("n1500")])
    found = illustrated(network.model([2499]), {"x": network.input}, engine)
    assert found.findings[0].proven and len(Page(render(found)).tags) < 2000


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/stored").glob("*.json")), ids=lambda p: p.name
)
def test_findings_stored_by_a_release_can_be_drawn(path):
    saved = findings.load(path)
    assert saved.summary in Page(render(saved)).text


def test_a_picture_that_makes_no_sense_is_drawn_without_an_error(hostile, tmp_path):
    (finding,) = hostile.findings
    nonsense = dataclasses.replace(
        finding.picture,
        opset=-5,
        points=(
            findings.Point("a", 0, "right", -1.0, 0.0),
            findings.Point("b", 0, "x", 1e308, 1e308),
        ),
        heat=(
            findings.HeatMap((), (), ((),)),
            findings.HeatMap((9, -1), (0, 0), ((None,), (0, 0))),
        ),
        values=((), (None, None), (1e308, -1e308)),
    )
    odd = dataclasses.replace(hostile, findings=(dataclasses.replace(finding, picture=nonsense),))
    assert len(write_html(odd, tmp_path / "r.html")) == 2


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "disable-background-networking disable-component-update disable-sync disable-quic"
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (
        "headless",
        "disable-gpu",
        "no-first-run",
        *quiet.split(),
        *["no-sandbox"] * as_root,
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 1100), ("light", 420)])
@pytest.mark.parametrize("fault", ["triggered", "hostile"])
def test_a_browser_shows_it_offline_legibly_and_within_the_window(
    browser, request, tmp_path, fault, scheme, width
):
    write_html(request.getfixturevalue(fault), tmp_path / "r.html")
    browser.set_window_size(width, 900)
    feature = {"name": "prefers-color-scheme", "value": scheme}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
    browser.get((tmp_path / "r.html").as_uri())
    seen = browser.execute_script("""
        const lightness = colour => Number(colour.match(/\\d+/g)[1]);
        const page = document.documentElement;
        return {
            fetched: performance.getEntriesByType("resource").length,
            spills: page.scrollWidth > page.clientWidth,
            ground: lightness(getComputedStyle(document.body).backgroundColor),
            ink: lightness(getComputedStyle(document.querySelector("svg .name")).fill),
            drawn: [...document.querySelectorAll("svg")].map(s => s.getBoundingClientRect().height),
        }""")
    assert not seen["fetched"] and not seen["spills"] and not browser.get_log("browser")
    assert (seen["ground"] < 60) == (scheme == "dark") and abs(seen["ground"] - seen["ink"]) > 180
    assert len(seen["drawn"]) >= 4 and min(seen["drawn"]) > 80
