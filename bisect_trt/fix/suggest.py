"""The remedies that a finding suggests, in tiers. A later tier asks more of the user."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from bisect_trt.conversion.study import like_the_engine
from bisect_trt.diagnose.classify.saved_file import stale_in
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.saved_file import remedy_of
from bisect_trt.diagnose.explain.sizes import show_sizes
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.reproduce.shapes import other_profile
from bisect_trt.experiment import EngineInfo, Span
from bisect_trt.findings import FileChange, Finding
from bisect_trt.fix import float32
from bisect_trt.fix.barriers import BARRIERS
from bisect_trt.fix.general import AFTER_REWRITES, BEFORE_REWRITES
from bisect_trt.fix.remedy import Remedy
from bisect_trt.fix.rewrites import registry
from bisect_trt.graph.annotations import annotated
from bisect_trt.graph.index import Graph, all_nodes, clusters
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.trial import Trial

Tiers = list[list[Remedy]]
_MOST_BARRIER_PLACES = 4
_OPTIMIZATION_LEVELS = (2, 0)


def remedies_for(
    finding: Finding | None, problem: Problem, trial: Trial, forced: set[str], engine: EngineInfo
) -> Tiers:
    """`trial` is the original on a failing input. None stands for a fault that has no node."""
    if finding is not None and finding.cured_by:
        plain = dataclasses.replace(finding, cured_by=())
        later = remedies_for(plain, problem, trial, forced, engine) if finding.nodes else []
        return [*([remedy] for remedy in _saved_again(finding, problem.graph, trial)), *later]
    if finding is not None and finding.kind in ("model", "export"):
        return []
    if finding is not None and finding.cause == "saturation":
        return []
    graph, low = problem.graph, trial.expected.low_precision
    named = [node.name for node in finding.nodes] if finding else []
    if low and (finding is None or finding.kind == "precision"):
        ladder = _float32_sums(trial, finding) + _float32_ladder(trial, named, forced)
        return [[remedy] for remedy in ladder] + ([] if finding else [_settings(problem, engine)])
    if finding is None:
        return [_settings(problem, engine)]

    hiders = [name for name in finding.hidden_by if name in graph.producer]
    others = [name for name in _inner_tensors(graph, finding) if name not in hiders]
    wide = [Remedy("float32", tuple(named))] if low else []
    if finding.cause == "parse error":
        return [[], wide]  # A refusal's own search has tried the rest.
    return [
        _rewrites(graph, named) + barriers(hiders),
        barriers(others) + _rewrites(graph, _lookalikes(graph, named)) + wide,
        changes_of(graph, names_in(finding)),
        [Remedy("output", tuple(names)) for names in (hiders, others) if names],
        _settings(problem, engine) + _other_profile(finding, problem, trial),
        _smaller_profile(finding, problem),
    ]


def names_in(finding: Finding) -> tuple[str, ...]:
    """Less the quantisers that only came along with an operator."""
    return tuple(node.name for node in finding.nodes if not node.supporting)


def changes_of(graph: Graph, names: Sequence[str]) -> list[Remedy]:
    """Other ways to write these nodes, and then the If or Loop that holds them."""

    def of(nodes: tuple[str, ...]) -> list[Remedy]:
        first, last = (
            [Remedy("general", nodes, key) for key in table]
            for table in (BEFORE_REWRITES, AFTER_REWRITES)
        )
        return [*first, *_rewrites(graph, nodes), *last] if nodes else []

    holders = tuple(
        node.name
        for node in all_nodes(graph.nodes)
        if node.name not in names and any(inner.name in names for inner in all_nodes([node]))
    )
    return of(tuple(names)) + of(holders)


def _saved_again(finding: Finding, graph: Graph, trial: Trial) -> list[Remedy]:
    """Every stale annotation goes, since one that is harmless today need not stay so."""
    changes = {change.kind: change for change in finding.cured_by}
    if stale := tuple(stale_in(trial)):
        changes["stale annotations"] = FileChange("stale annotations", stale)

    def remedy() -> Remedy:
        dropped = [c for c in changes.values() if c.kind in ("stale annotations", "annotations")]
        names = tuple(name for change in dropped for name in change.names)
        return Remedy("save", names, listing(map(remedy_of, changes.values())))

    fewest = remedy()
    if everything := tuple(value.name for value in annotated(graph.model.graph)):
        changes["annotations"] = FileChange("annotations", everything)
    return [fewest, remedy()]


def _float32_sums(trial: Trial, finding: Finding | None) -> list[Remedy]:
    """For rounding in products, or all through the model, on an engine that adds up in FP16."""
    graph, config = trial.graph, trial.experiment.config
    if finding is None or finding.cause not in ("rounding", "drift", "cancellation", "tolerance"):
        return []
    if not like_the_engine(trial.engine, trial.context.rounding(graph, config)).half_sums:
        return []
    products = [
        graph.nodes[index].name
        for index, dtype in trial.expected.formats.items()
        if graph.nodes[index].op_type in PRODUCTS and dtype.name == "float16"
    ]
    named = [node.name for node in finding.nodes]
    if not products or not set(named) <= set(products):
        return []
    return [Remedy("sums", tuple(named or products))]


def _float32_ladder(trial: Trial, named: Sequence[str], forced: set[str]) -> list[Remedy]:
    graph = trial.graph
    seeds = {graph.index[name] for name in named if name in graph.index}
    if not forced.issuperset(named):
        seeds |= float32.around(trial, seeds)
    seeds |= {graph.index[name] for name in forced}
    rungs = (tuple(graph.nodes[i].name for i in sorted(r)) for r in float32.ladder(graph, seeds))
    return [Remedy("float32", names, needed=frozenset(forced)) for names in dict.fromkeys(rungs)]


def _rewrites(graph: Graph, names: Iterable[str]) -> list[Remedy]:
    wanted = set(names)
    nodes = [node for node in all_nodes(graph.nodes) if node.name in wanted]
    return [
        Remedy("rewrite", fitting, key)
        for key, rewrite in registry().items()
        if (fitting := tuple(node.name for node in nodes if node.op_type in rewrite.OP_TYPES))
    ]


def _lookalikes(graph: Graph, names: Sequence[str]) -> list[str]:
    """An operator that is wrong in one place is often wrong wherever it is used."""
    kinds = {node.op_type for node in all_nodes(graph.nodes) if node.name in names}
    alike = [node.name for node in all_nodes(graph.nodes) if node.op_type in kinds]
    return alike if len(alike) > len(names) else []


def barriers(tensors: Sequence[str]) -> list[Remedy]:
    return [Remedy("barrier", tuple(tensors), key) for key in BARRIERS if tensors]


def _inner_tensors(graph: Graph, finding: Finding) -> list[str]:
    """In each place: between the nodes, or else on both sides of the one. And at any trigger."""
    named = {graph.index[node.name] for node in finding.nodes if node.name in graph.index}
    tensors = []
    for nodes in clusters(named, graph.neighbours):
        made, read = graph.written_by(nodes), graph.read_by(nodes)
        inner = [name for name in made if name in read] or [*read, *made]
        places = [name for name in inner if name in graph.producer and graph.can_mark(name)]
        tensors += places[-_MOST_BARRIER_PLACES:]
    return list(dict.fromkeys([*tensors, *finding.triggered_by]))


def _settings(problem: Problem, engine: EngineInfo) -> list[Remedy]:
    remedies = [
        Remedy("setting", how=f"at optimisation level {n}", setting=(("optimization_level", n),))
        for n in _OPTIMIZATION_LEVELS
        if "optimization_level" not in engine.lacks
        if "level" in engine.kind.tunable and n != problem.config.flat()["optimization_level"]
    ]
    if problem.config.tf32 and "tf32" in engine.kind.tunable:
        remedies.append(Remedy("setting", how="without TF32", setting=(("tf32", False),)))
    return remedies


def _other_profile(finding: Finding, problem: Problem, trial: Trial) -> list[Remedy]:
    """Only a wider one, which takes every shape that the user's does."""
    if not (finding.shapes and finding.shapes.profile_matters) or len(problem.profiles) != 1:
        return []
    wide = other_profile(problem.graph, problem.profiles[0], trial.experiment.feeds)
    return [Remedy("profile", how="for a range of batch sizes", profiles=(wide,))] if wide else []


def _smaller_profile(finding: Finding, problem: Problem) -> list[Remedy]:
    passing = finding.shapes and finding.shapes.passing
    if not passing or len(problem.profiles) != 1 or passing.keys() != problem.profiles[0].keys():
        return []

    def capped(span: Span, limit: tuple[int, ...]) -> Span:
        low, best, high = (tuple(map(min, shape, limit)) for shape in span.shapes)
        return dataclasses.replace(span, shapes=(low, best, high))

    profile = {name: capped(span, passing[name]) for name, span in problem.profiles[0].items()}
    how = f"for at most {show_sizes(problem.graph.inputs, passing)}"
    return [Remedy("profile", how=how, profiles=(profile,))]
