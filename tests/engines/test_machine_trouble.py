"""What the machine does is no node's fault, and nor is what a cut's own ends do."""

import json

import numpy as np
import onnx
import pytest

from tests.standin.interpreter import Fault
from tests.support import parse

MODEL = """g (float[4,8] x) => (float[4,8] y) {
    a = Softmax(x)  b = Transpose(a)  c = Softmax(b)  d = Transpose(c)  y = LogSoftmax(d) }"""
RUN = "run model.onnx --input x.npy --candidate tensorrt --json found.json"
SHORT = (
    "Tactic Device request: 9216MB Available: 1536MB. Device memory is insufficient to use tactic."
)
NO_TACTIC = "10: Could not find any implementation for node c."
DEAD = "1: [softmax.cpp::execute::99] Cuda Runtime (an illegal memory access was encountered)"


@pytest.fixture
def run(cli, tmp_path):
    onnx.save(parse(MODEL, 17), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((4, 8), np.float32) * 3)

    def run(installed, flags=""):
        cli(installed, f"{RUN} {flags}")
        found = json.loads((tmp_path / "found.json").read_text())
        return found, [[node["name"] for node in each["nodes"]] for each in found["findings"]]

    return run


def test_a_build_that_was_short_of_memory_blames_no_node_and_is_not_kept(run, stand_in):
    installed = stand_in("10.3.0")
    found, named = run(installed.plant(Fault(node="c", refuses=NO_TACTIC, warns=SHORT)))
    assert (found["verdict"], named) == ("inconclusive", []) and "memory" in found["summary"]
    assert run(installed.plant())[0]["verdict"] == "agree"


def test_a_dead_context_is_not_used_again(run, stand_in):
    installed = stand_in("10.3.0")
    found, named = run(installed.plant(Fault(node="c", kills_cuda=DEAD)))
    assert (found["verdict"], named) == ("fails", [["c"]])


def test_a_fault_in_fp16_alone_is_not_taken_for_a_fusion_with_its_neighbour(run, stand_in):
    installed = stand_in("10.3.0").plant(Fault(node="c", precision="HALF"), spares_reformats=True)
    found, named = run(installed, "--fp16")
    assert named == [["c"]]
    assert (found["findings"][0]["kind"], found["findings"][0]["proven"]) == ("operator", True)
