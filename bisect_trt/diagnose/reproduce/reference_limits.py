"""Nodes that the reference cannot vouch for: invalid ones, plugins, and random operators."""

from __future__ import annotations

from collections.abc import Collection

from bisect_trt.core.experiment import Outcome
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.reproduce.undefined import SIZED_BY_VALUES
from bisect_trt.diagnose.reproduce.whole_model import Feeds, WholeModel, shapes_of
from bisect_trt.inputs.ties import ReferenceFailure
from bisect_trt.trial import Trial


def fails_by_users_shapes(model: WholeModel, feeds: Feeds, refusal: ReferenceFailure) -> bool:
    """Whether an input of our making fails by the user's own shapes, and by nothing of ours."""
    problem, ties, shapes = model.problem, model.ties, shapes_of(feeds)
    invalid = model.expected(feeds).survey.gaps[refusal.node].invalid
    if (
        problem.covering
        or not invalid
        or ties.applied(shapes) != shapes
        or _by_values(model, feeds, refusal)
    ):
        return False
    return not may_break_a_tie(model, feeds, refusal.inputs)


def may_break_a_tie(model: WholeModel, feeds: Feeds, inputs: Collection[str]) -> bool:
    """Whether sizes of our choosing may differ where the model, unknown to us, needs them equal."""
    problem, origin = model.problem, model.origin
    sizes = [model.ties.free_sizes(name) for name in inputs]
    chosen = set().union(*sizes)
    if origin.random and (feeds is origin.feeds or model.refusal(origin.feeds)):
        given = {*problem.shapes, *(name for profile in problem.profiles for name in profile)}
        if any(given.isdisjoint(dict(group)) for group in chosen):
            return True
    else:
        now, known = shapes_of(feeds), shapes_of(origin.feeds)
        chosen = {group for group in chosen if any(now[n][a] != known[n][a] for n, a in group)}
    return bool(chosen) and not any(chosen <= each for each in sizes)


def _by_values(model: WholeModel, feeds: Feeds, refusal: ReferenceFailure) -> bool:
    """Whether values that we made up reach the node as indices, or any node before it as sizes."""
    graph = model.context.graph
    index, facts = graph.index[refusal.node], model.expected(feeds).facts
    operands = [
        name
        for name in graph.reads[index][1:]
        if name not in facts or "float" not in facts[name].dtype
    ]
    for before in graph.ancestors(graph.writes[index]):
        if (first := SIZED_BY_VALUES.get(graph.nodes[before].op_type)) is not None:
            operands += graph.reads[before][first:]
    operands = [name for name in operands if not graph.is_derived(name)]
    read = graph.read_by(graph.ancestors(operands, stop=set(graph.written_by(graph.derived))))
    given = {n for profile in model.problem.profiles for n in profile if profile[n].values}
    return any(name in graph.inputs and name not in given for name in (*operands, *read))


def without_randomness(trial: Trial) -> Trial:
    """Both engines get the same recorded draws."""
    nodes = trial.graph.random & trial.nodes
    pinned = trial.splice(trial.leaving(nodes)) if nodes else None
    if pinned is None:
        return trial
    trial.listener.warn(notes.random_nodes(trial.names(nodes)))
    return pinned


def around_unknown_nodes(trial: Trial) -> Trial:
    """Compares up to each node that only the candidate has, and goes on from what it gave there."""
    graph = trial.graph
    while gaps := trial.expected.survey.gaps:
        nodes = {graph.index[name] for name in gaps} & graph.ancestors(trial.outputs, trial.given)
        if not nodes:
            break
        names = trial.names(nodes)
        results = trial.leaving(nodes)
        outcome = trial.attempt(results)
        if any(name not in outcome.tensors for name in results):
            raise stops.result_unseen(names)
        before = [n for n in graph.read_by(nodes) if n in graph.producer and graph.can_mark(n)]
        outputs = tuple(dict.fromkeys((*trial.outputs, *before)))
        feeds = {**trial.experiment.feeds, **{name: outcome.tensors[name] for name in results}}
        live = frozenset(graph.ancestors(outputs, stop={*trial.given, *results}))
        used = {*graph.read_by(live), *outputs}
        feeds = {name: value for name, value in feeds.items() if name in used}
        trial = trial.but(nodes=live, outputs=outputs, feeds=feeds, profiles=(), profile=0)
        trial.listener.warn(notes.compared_around(names))
    return trial


def unknown_in(trial: Trial) -> set[int]:
    """The nodes whose results a comparable trial has taken from the candidate itself."""
    graph = trial.graph
    return {graph.producer[name] for name in trial.given if name in graph.producer} - graph.random


def comparable(trial: Trial, outcome: Outcome) -> tuple[Trial, Outcome]:
    """The trial and its outcome, with unknown and random nodes replaced by recorded values.

    Unknown nodes go first, since a random node behind one needs its values.
    """
    judged = without_randomness(around_unknown_nodes(trial))
    if left := trial.graph.random & judged.nodes:
        raise stops.draws_unrecorded(trial.names(left)[0])
    if judged is not trial and (outcome := judged.attempt()).failed:
        raise stops.broken_by_our_values(outcome, draws=False)
    return judged, outcome
