"""A race that needs a large batch, where every pass of the reference is dear."""

import dataclasses
import functools

import numpy as np
import pytest

from bisect_trt.core.experiment import Outcome, Span, Status
from bisect_trt.diagnose.locate import races
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.fix.repair import repair
from bisect_trt.numerics.compare import State
from bisect_trt.trial import expected
from tests.simulation.engine import SimulatedEngine
from tests.simulation.harness import simulate
from tests.simulation.networks import Network
from tests.simulation.rules import Rule


class Racing(SimulatedEngine):
    def __init__(self, batches):
        super().__init__([Rule("n80", "faint", ("n79", "n80"), min_nodes=159, run_rate=0.6)])
        self.info, self.batches = dataclasses.replace(self.info, gpu="simulated"), batches

    def run(self, feeds, experiment):
        active = self._active
        self._active = active if min(map(len, feeds.values())) in self.batches else {}
        outcome, self._active = super().run(feeds, experiment), active
        return outcome


@pytest.fixture
def passes(monkeypatch):
    """The batch and the rounded runs of each pass over the whole model, which counts as large."""
    made, run = [], Interpreter.__call__

    def counted(self, experiment, question):
        if len(experiment.nodes) >= 160:
            made.append((len(experiment.feeds["x"]), question.rounded_runs))
        return run(self, experiment, question)

    monkeypatch.setattr(Interpreter, "__call__", counted)
    monkeypatch.setattr(expected, "_FEW_NODES", 100)
    monkeypatch.setattr(races, "_LARGE_NODES", 100)
    return made


def under_a_profile(engine, afterwards):
    network = Network(np.random.default_rng(0), [[index - 1] for index in range(160)])
    model = network.model([159])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    profile = {"x": Span(((1, 8), (32, 8), (32, 8)))}
    feeds = {"x": network.input[:1]}
    return simulate(model, feeds, engine, afterwards=afterwards, profiles=(profile,))


@pytest.mark.parametrize("batches", [range(8, 33), [*range(8, 16), 32]])
def test_it_is_bounded_located_and_fixed_with_no_envelope_at_that_batch(tmp_path, passes, batches):
    found = under_a_profile(Racing(batches), functools.partial(repair, tmp_path / "fixed.onnx"))
    assert found.findings[0].shapes.summary == "Right up to batch 7, wrong from 8."
    (change,) = found.fix.changes
    assert change.startswith("put a Gather of all rows after t79")
    assert "sample at opt, distinct rows" in found.fix.covers
    assert max(batch for batch, rounded in passes if rounded) == 8


def test_behind_a_refusal_it_is_found_and_fixed_as_cheaply(tmp_path, passes):
    class Refusing(Racing):
        def build(self, build):
            reads = {node.name: node.input for node in build.model.graph.node}
            marked = {value.name for value in build.model.graph.output}
            if "n49" in reads and "t49" in reads.get("n50", ()) and "t49" not in marked:
                return Outcome(Status.BUILD_ERROR, stage="build", message="No kernel was found.")
            return super().build(build)

    fix = functools.partial(repair, tmp_path / "fixed.onnx")
    found = under_a_profile(Refusing(range(8, 33)), fix)
    assert [finding.kind for finding in found.findings] == ["unsupported", "nondeterministic"]
    assert found.findings[1].shapes.summary == "Right up to batch 7, wrong from 8."
    assert found.fix.status == "fixed" and len(found.fix.changes) == 2
    assert max(batch for batch, rounded in passes if rounded) == 8
    assert passes.count((32, 0)) <= 7  # Four are for the stretches of the draft and the file.


def test_a_close_call_gets_a_finer_envelope_only_if_no_run_is_plainly_wrong(passes):
    def judge(model, session, record):
        trial = model.trial({"x": np.random.default_rng(1).standard_normal((32, 8), np.float32)})
        right = trial.expected.values(["t159"])["t159"]
        reach = trial.expected.judge({"t159": -right})["t159"].reach
        close = right.copy()
        close[3] *= 1 + 4 * reach
        runs = [{"t159": value} for value in (right, close, -right)]
        for count, states in ((3, "RIGHT UNJUDGED VALUES"), (2, "RIGHT VALUES")):
            seen = trial.judge_runs(Outcome(Status.RAN, runs[0], others=tuple(runs[1:count])))
            assert [s.comparisons["t159"].state for s in seen] == [State[s] for s in states.split()]
            finest.append(max(rounded for batch, rounded in passes if batch == 32))

    finest = []
    under_a_profile(Racing(()), judge)
    assert finest == [2, 8]
