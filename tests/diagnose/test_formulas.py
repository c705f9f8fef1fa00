"""Searches against oracles that are boolean formulas."""

from pathlib import Path

import numpy as np
import pytest

from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.diagnose.reduce.shrink import Selection, shrink
from bisect_trt.diagnose.reproduce.boundary import boundary
from bisect_trt.graph.index import Graph
from tests.simulation.networks import Network, random_topology


@pytest.mark.parametrize("needed", [{0}, {63}, {3, 40}, {1, 2, 60}])
def test_a_minimal_subset_is_found_in_few_calls(needed):
    calls = []
    assert set(minimal_subset(range(64), lambda s: calls.append(s) or needed <= set(s))) == needed
    assert len(calls) <= 22 * len(needed)


@pytest.mark.parametrize("seed", range(20))
def test_shrinking_ends_where_no_node_can_go_even_if_failure_is_not_monotone(seed):
    rng = np.random.default_rng(seed)
    graph = Graph(Network(rng, random_topology(rng, 120)).model([119]), Path())
    a, b, c, d = (int(index) for index in rng.choice(120, 4, replace=False))

    def fails(part):
        return () if {a, b} <= part.nodes and (c not in part.nodes or d in part.nodes) else None

    assert shrink(graph, Selection(frozenset(range(120))), fails).nodes == {a, b}


def test_dimensions_that_are_equal_move_together_to_the_boundary():
    right, wrong = {"ids": (1, 8), "mask": (1, 8)}, {"ids": (32, 8), "mask": (32, 8)}
    found = boundary(right, wrong, lambda shapes: shapes["ids"][0] > 16)
    assert found == ({"ids": (16, 8), "mask": (16, 8)}, {"ids": (17, 8), "mask": (17, 8)})
