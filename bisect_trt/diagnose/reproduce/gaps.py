"""Nodes that the reference cannot vouch for: invalid ones, plugins, and random operators."""

from __future__ import annotations

from collections.abc import Collection

from bisect_trt.diagnose.explain.describe import listing, node_infos, show_shapes
from bisect_trt.diagnose.record import Case, Casebook
from bisect_trt.diagnose.reproduce.whole_model import Feeds, Stage, shapes_of
from bisect_trt.errors import InconclusiveError, first_line
from bisect_trt.experiment import Outcome
from bisect_trt.findings import Evidence, Finding
from bisect_trt.inputs.ties import Refusal
from bisect_trt.trial.trial import Scene

# Operators whose result's shape hangs on values: those of their operands from this position on.
_SIZED_BY_VALUES = {
    **dict.fromkeys("ConstantOfShape If Loop NonMaxSuppression NonZero Range Unique".split(), 0),
    **dict.fromkeys(
        "Compress Expand OneHot Pad Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze".split(),
        1,
    ),
}


def model_fault(scene: Scene) -> Case | None:
    """A node that neither ONNX Runtime nor ONNX's own evaluator can run on these inputs."""
    graph = scene.graph
    live = graph.ancestors(scene.outputs, scene.given)
    for name, gap in scene.truth.survey.gaps.items():
        index = graph.index[name]
        if not gap.invalid or index not in live:
            continue
        shapes = show_shapes(shapes_of(scene.experiment.feeds))
        finding = Finding(
            "model",
            proven=True,
            nodes=node_infos(scene, [index]),
            summary=f"The model is at fault: {name} cannot run at {shapes} in any engine.",
            message=gap.reason,
            evidence=(
                Evidence(
                    "reference_fails", True, "ONNX Runtime and ONNX's evaluator both refuse it"
                ),
            ),
            next_step="If a size is fixed inside the model, export it again with dynamic axes. "
            "Otherwise check the input's shape and values.",
        )
        return Case(finding, scene, nodes=frozenset({index}))
    return None


def convicts(stage: Stage, feeds: Feeds, refusal: Refusal) -> bool:
    """Whether an input of our making fails by the user's own shapes, and by nothing of ours."""
    problem, ties, shapes = stage.problem, stage.ties, shapes_of(feeds)
    invalid = stage.truth(feeds).survey.gaps[refusal.node].invalid
    if (
        problem.covering
        or not invalid
        or ties.applied(shapes) != shapes
        or _by_values(stage, feeds, refusal)
    ):
        return False
    return not may_break_a_tie(stage, feeds, refusal.inputs)


def may_break_a_tie(stage: Stage, feeds: Feeds, inputs: Collection[str]) -> bool:
    """One that we did not find: sizes were ours to choose, or were set apart in several inputs."""
    problem, origin = stage.problem, stage.origin
    sizes = [stage.ties.free_sizes(name) for name in inputs]
    chosen = set().union(*sizes)
    if origin.random and (feeds is origin.feeds or stage.refusal(origin.feeds)):
        given = {*problem.shapes, *(name for profile in problem.profiles for name in profile)}
        if any(given.isdisjoint(dict(group)) for group in chosen):
            return True
    else:
        now, known = shapes_of(feeds), shapes_of(origin.feeds)
        chosen = {group for group in chosen if any(now[n][a] != known[n][a] for n, a in group)}
    return bool(chosen) and not any(chosen <= each for each in sizes)


def _by_values(stage: Stage, feeds: Feeds, refusal: Refusal) -> bool:
    """Whether values that we made up reach the node as indices, or any node before it as sizes."""
    graph = stage.lab.graph
    index, facts = graph.index[refusal.node], stage.truth(feeds).facts
    operands = [
        name
        for name in graph.reads[index][1:]
        if name not in facts or "float" not in facts[name].dtype
    ]
    for before in graph.ancestors(graph.writes[index]):
        if (first := _SIZED_BY_VALUES.get(graph.nodes[before].op_type)) is not None:
            operands += graph.reads[before][first:]
    operands = [name for name in operands if not graph.is_derived(name)]
    read = graph.read_by(graph.ancestors(operands, stop=set(graph.written_by(graph.derived))))
    given = {n for profile in stage.problem.profiles for n in profile if profile[n].values}
    return any(name in graph.inputs and name not in given for name in (*operands, *read))


def without_randomness(scene: Scene, book: Casebook) -> Scene:
    """Both engines get the same recorded draws."""
    nodes = scene.graph.random & scene.nodes
    pinned = scene.splice(scene.leaving(nodes)) if nodes else None
    if pinned is None:
        return scene
    names = listing(scene.graph.nodes[index].name for index in sorted(nodes))
    book.warn(f"Not judged: {names}, being random. Both engines were given the same draws.")
    return pinned


def around_unknown_nodes(scene: Scene, book: Casebook) -> Scene:
    """Compares up to each node that only the candidate has, and goes on from what it gave there."""
    graph = scene.graph
    while gaps := scene.truth.survey.gaps:
        nodes = {graph.index[name] for name in gaps} & graph.ancestors(scene.outputs, scene.given)
        if not nodes:
            break
        names = listing(graph.nodes[index].name for index in sorted(nodes))
        results = scene.leaving(nodes)
        outcome = scene.attempt(results)
        if any(name not in outcome.tensors for name in results):
            raise InconclusiveError(
                f"The reference cannot compute {names}, and the candidate does not show the result."
            )
        before = [n for n in graph.read_by(nodes) if n in graph.producer and graph.can_mark(n)]
        outputs = tuple(dict.fromkeys((*scene.outputs, *before)))
        feeds = {**scene.experiment.feeds, **{name: outcome.tensors[name] for name in results}}
        live = frozenset(graph.ancestors(outputs, stop={*scene.given, *results}))
        used = {*graph.read_by(live), *outputs}
        feeds = {name: value for name, value in feeds.items() if name in used}
        scene = scene.but(nodes=live, outputs=outputs, feeds=feeds, profiles=(), profile=0)
        book.warn(
            f"Not judged: {names}, which the reference does not implement. "
            "The model was compared up to there and from there on."
        )
    return scene


def comparable(scene: Scene, book: Casebook) -> Scene:
    """A random node behind an unknown one can only be given its draws once that has values."""
    scene = without_randomness(around_unknown_nodes(scene, book), book)
    if left := scene.graph.random & scene.nodes:
        raise InconclusiveError(
            f"{scene.graph.nodes[min(left)].name} is random, and its draws cannot be recorded.",
            "Export the model with the random values as an input.",
        )
    return scene


def broken_by_us(values: str, outcome: Outcome) -> InconclusiveError:
    return InconclusiveError(
        f"The engine takes the model, but not once it is fed {values}, so nothing can be compared: "
        f"{first_line(outcome.message or outcome.status.value)}.",
        "Cut the model before or after those nodes, and check that part.",
    )
