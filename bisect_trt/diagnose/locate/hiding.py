"""Finds a minimal set of marks that cures the whole model. Every answer has been built and run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from bisect_trt.core.experiment import Experiment
from bisect_trt.diagnose.locate.builds import is_right
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.graph.index import Graph
from bisect_trt.trial import Trial

_SINGLE_TRIES = 3


def hiding_marks(
    trial: Trial,
    nodes: Collection[int],
    cures: Callable[[list[str]], bool],
    known: Sequence[Sequence[str]] = (),
) -> list[str]:
    """`known` holds sets of marks that were seen, or are expected, to hide the fault."""
    inner, own = _own_marks(trial, nodes)
    sets = sorted((list(marks) for marks in known if marks), key=len)
    tries = [marks for marks in sets if len(marks) == 1]
    tries += [[name] for name in inner[:_SINGLE_TRIES]]
    if inner:
        tries += [inner, own]
    found = next((marks for marks in (*tries, *sets) if cures(marks)), None)
    return [] if found is None else minimal_subset(found, cures)


def single_hiders(cut: Trial) -> Iterator[str]:
    """Single marks that cure a cut. Many marks slow an engine down, which hides any race."""
    inner = _own_marks(cut, cut.nodes)[0][::-1]
    return (name for name in inner if is_right(cut.observe([name])))


def hiders_of_a_cut(cut: Trial) -> tuple[str, ...]:
    return tuple(itertools.islice(single_hiders(cut), _SINGLE_TRIES))


def likely_hiders(trial: Trial, nodes: Collection[int]) -> Iterator[Experiment | None]:
    if trial.repeats.comes_and_goes:
        return
    for name in _own_marks(trial, nodes)[0][:_SINGLE_TRIES]:
        yield trial.asked([name])


def _own_marks(trial: Trial, nodes: Collection[int]) -> tuple[list[str], list[str]]:
    """The tensors between these nodes, the likeliest cure first, and all that they make."""
    graph = trial.graph
    read = set(graph.read_by(nodes))
    own = [n for n in graph.written_by(nodes) if _may_hide(graph, n) and n not in trial.outputs]
    # A tensor that several nodes read is the likeliest to be written out anyway.
    return sorted(filter(read.__contains__, own), key=lambda n: -len(graph.consumers[n])), own


def _may_hide(graph: Graph, tensor: str) -> bool:
    """A quantise pair is never parted from the operator that it feeds, but may be from a pair."""
    readers = graph.consumers.get(tensor, ())
    between_pairs = graph.producer[tensor] in graph.dequantizers and bool(readers)
    between_pairs = between_pairs and graph.quantizers.issuperset(readers)
    return graph.can_mark(tensor) or (between_pairs and not graph.is_derived(tensor))
