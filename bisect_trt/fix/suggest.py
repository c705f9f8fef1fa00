"""The remedies that a finding suggests, in tiers. A later tier asks more of the user."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from bisect_trt.conversion.study import like_the_engine
from bisect_trt.core.experiment import EngineInfo, Span
from bisect_trt.core.findings import FileChange, Finding
from bisect_trt.diagnose.classify.saved_file import stale_in
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.saved_file import remedy_of
from bisect_trt.diagnose.explain.sizes import show_sizes
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.reproduce.shapes import other_profile
from bisect_trt.fix import float32, places
from bisect_trt.fix.barriers import BARRIERS, BARRIERS_TO_A_RACE
from bisect_trt.fix.first_place import FirstPlace
from bisect_trt.fix.general import AFTER_REWRITES, BEFORE_REWRITES
from bisect_trt.fix.remedy import Remedy
from bisect_trt.fix.rewrites import registry
from bisect_trt.graph.annotations import annotated
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.trial import Trial

_OPTIMIZATION_LEVELS = (2, 0)


def remedies_for(
    finding: Finding | None,
    problem: Problem,
    trial: Trial,
    forced: set[str],
    engine: EngineInfo,
    place: FirstPlace | None = None,
) -> Iterator[list[Remedy]]:
    """`trial` is the original on a failing input. None stands for a fault that has no node."""
    graph, is_low = problem.graph, trial.expected.low_precision
    named = [node.name for node in finding.nodes] if finding else []
    if finding is not None and finding.cured_by:
        yield from ([remedy] for remedy in _saved_again(finding, graph, trial))
        if not finding.nodes:
            return
    if finding is not None and (
        finding.kind in ("model", "export") or finding.cause == "saturation"
    ):
        return
    if is_low and (finding is None or finding.kind == "precision"):
        ladder = _float32_sums(trial, finding) + _float32_ladder(trial, named, forced)
        yield from ([remedy] for remedy in ladder)
        if finding is not None:
            return
    if finding is None:
        yield _settings(problem, engine)
        return

    in_float32 = [Remedy("float32", tuple(named))] if is_low else []
    if finding.cause == "parse error":
        yield in_float32  # A refusal's own search has tried the rest.
        return
    if is_race(finding):
        yield from _against_a_race(graph, finding)
    else:
        yield from _against_a_steady_fault(graph, finding, place, in_float32)
    yield _settings(problem, engine) + _other_profile(finding, problem, trial)
    yield _smaller_profile(finding, problem)


def is_race(finding: Finding) -> bool:
    by_build = finding.rate is not None and finding.rate.varies == "build"
    return finding.kind == "nondeterministic" and not by_build


def _against_a_race(graph: Graph, finding: Finding) -> Iterator[list[Remedy]]:
    """No rewrite: the operators are right, and the order in which their kernels run is not."""
    hiders = [name for name in finding.hidden_by if name in graph.producer]
    ends = [places.ends_of_branches(graph, finding, likeliest=each) for each in (True, False)]
    outputs = []
    for choices in (ends, [hiders], [places.inner_tensors(graph, finding)]):
        spread = (tuple(places.wherever_it_could_race(graph, each)) for each in choices if each)
        sets = list(dict.fromkeys(spread))
        yield [
            Remedy("barrier", names, key, grounds="race")
            for key in BARRIERS_TO_A_RACE
            for names in sets
        ]
        outputs += [Remedy("output", names, grounds="race") for names in sets]
    yield outputs


def _against_a_steady_fault(
    graph: Graph, finding: Finding, place: FirstPlace | None, in_float32: list[Remedy]
) -> Iterator[list[Remedy]]:
    """What cures the first place's cut comes first, and what does not comes after the outputs."""
    hiders = [name for name in finding.hidden_by if name in graph.producer]
    if place and not hiders:
        hiders = place.hiders()
    finding = places.with_like_places(graph, finding)
    hiders = places.in_each_place(graph, finding, hiders)
    others = [name for name in places.inner_tensors(graph, finding) if name not in hiders]
    outputs = [Remedy("output", tuple(names)) for names in (hiders, others) if names]
    siblings = tuple(places.later_siblings(graph, finding))
    tiers = [
        barriers(hiders),
        [Remedy("own input", siblings, key) for key in BARRIERS if siblings],
        _rewrites(graph, [node.name for node in finding.nodes]),
        barriers(others) + in_float32,
        changes_of(graph, names_in(finding)),
    ]
    if place is None:
        yield from (*tiers, outputs)
        return
    for tier in tiers:
        cures = place.cures(tier)
        yield from (cures[:1], cures[1:]) if cures else ()
    yield from (outputs, *tiers)


def names_in(finding: Finding) -> tuple[str, ...]:
    """The finding's nodes, without the quantisers that only came along with an operator."""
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


def barriers(tensors: Sequence[str]) -> list[Remedy]:
    return [Remedy("barrier", tuple(tensors), key) for key in BARRIERS if tensors]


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
