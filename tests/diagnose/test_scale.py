"""Build counts on a simulated engine. They are deterministic, so they are asserted."""

import math

import numpy as np
import pytest

from bisect_trt.trial.context import SearchOptions
from tests.simulation.engine import SimulatedEngine
from tests.simulation.harness import simulate
from tests.simulation.networks import Network, random_topology
from tests.simulation.rules import Rule
from tests.simulation.scenarios import Scenario

PLACES = ["first", "last", "side branch", "multi-output", "unnamed", "out of order"]


def plant(place, size):
    """A model of `size` nodes, its input, the engine, and the faulty node's output."""
    rng = np.random.default_rng([size, PLACES.index(place)])
    while True:
        half = int(rng.integers(size // 4, size * 3 // 4))
        network = Network(rng, random_topology(rng, half))
        split, join = network.add_split(half - 1)
        for parents in random_topology(rng, size - join - 1):
            network.add([parent + join + 1 for parent in parents])
        branches = [parents[-1] for parents in network.parents if len(parents) == 3]
        chosen = {
            "first": 0,
            "last": size - 1,
            "multi-output": split,
            "side branch": rng.choice(branches),
        }
        node = chosen.get(place, rng.integers(size))
        scenario = Scenario(network, [size - 1], [Rule(f"n{node}")])
        if scenario.error() > 0.5:
            break
    model = network.model(scenario.outputs)
    if place == "unnamed":
        for each in model.graph.node:
            each.name = ""
    if place == "out of order":
        shuffled = [model.graph.node[index] for index in rng.permutation(size)]
        model.graph.ClearField("node")
        model.graph.node.extend(shuffled)
    return model, {"x": network.input}, SimulatedEngine(scenario.rules), f"t{node}"


def assert_names(findings, tensor):
    (finding,) = findings.findings
    (node,) = finding.nodes
    assert (finding.kind, finding.proven, node.outputs[-1].name) == ("operator", True, tensor)


@pytest.mark.parametrize(("place", "size"), [("last", 5000), *((each, 400) for each in PLACES)])
def test_a_plain_fault_among_up_to_5000_nodes_takes_at_most_8_builds(place, size):
    model, feeds, engine, tensor = plant(place, size)
    findings = simulate(model, feeds, engine)
    assert_names(findings, tensor)
    assert findings.cost.builds <= 8 and engine.most_outputs <= 1 + 256


@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("place", PLACES)
def test_binary_search_takes_at_most_log2_plus_5_builds(place, size):
    model, feeds, engine, tensor = plant(place, size)
    findings = simulate(model, feeds, engine, options=SearchOptions(binary=True))
    assert_names(findings, tensor)
    assert findings.cost.builds <= math.ceil(math.log2(size)) + 5 and engine.most_outputs <= 6
