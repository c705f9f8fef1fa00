"""Measures what quantisation costs and, past the limit, names the quantisers that cost it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from bisect_trt.core.findings import (
    Measurement,
    Quantisation,
    QuantiserInfo,
    Tradeoff,
    finite_or_none,
)
from bisect_trt.graph.source import scope_of
from bisect_trt.quantisation.causes import with_cause
from bisect_trt.quantisation.loss import Limit, Loss
from bisect_trt.quantisation.quantisers import Quantiser
from bisect_trt.quantisation.ranking import EffectQueue, fewest
from bisect_trt.quantisation.study import Study
from bisect_trt.quantisation.values import Values

_RUNNERS_UP = 8  # Shown after the culprits, of those that the search happened to measure.
_RANKED_WITH_NO_LIMIT = 3
_ORT_QUANTISER = "onnx.quantize"


def measure(study: Study) -> Quantisation:
    """Two runs: the model as it is, and the float model."""
    loss = study.loss({}, study.everything)
    counted = set(study.counted)
    return Quantisation(
        error=finite_or_none(loss.error),
        samples=len(study.samples),
        quantisers=sum(not q.is_bias for q in study.quantisers),
        against="float model" if study.original else "float activations",
        limit=study.limit.max_error,
        acceptable=study.limit.allows(loss) if study.limit else None,
        rejected=loss.rejected,
        outputs=measurements(loss, study.limit),
        uncounted=tuple(q.name for q in study.quantisers if not q.is_bias and q not in counted),
    )


def blame(study: Study, measured: Quantisation) -> Quantisation:
    """Names no culprit if the limit fails even with every quantiser removed."""
    samples = study.everything
    tried: dict[tuple[Quantiser, ...], Loss] = {}

    def without(removed: Sequence[Quantiser]) -> Loss:
        return tried.setdefault(tuple(removed), study.loss(dict.fromkeys(removed), samples))

    floor = study.loss(dict.fromkeys(study.counted), samples)
    measured = dataclasses.replace(measured, floor=finite_or_none(floor.error))
    if not study.counted or not study.limit.allows(floor):
        return measured
    values = study.values(samples)
    removal = fewest(
        likeliest_first(study.counted, values),
        lambda removed: study.effect_on_worst(dict.fromkeys(removed), samples, {}),
        without,
        study.limit,
    )
    culprits = sorted(removal.items, key=lambda q: -removal.effects[q])
    others = sorted(removal.effects.keys() - set(culprits), key=lambda q: -removal.effects[q])
    ranking = [
        with_cause(_info(study, q, removal.effects[q], culprit=True), q, values[q])
        for q in culprits
    ]
    ranking += [_info(study, q, removal.effects[q], culprit=False) for q in others[:_RUNNERS_UP]]

    count, total = len(culprits), measured.quantisers
    curve = {n: without(culprits[:n]) for n in (0, count // 4, count // 2, count)}
    curve.update({len(r): loss for r, loss in tried.items() if set(r) == set(culprits[: len(r)])})
    curve[len(study.counted)] = floor
    return dataclasses.replace(
        measured,
        remaining=finite_or_none(curve[count].error),
        each_needed=removal.each_needed,
        ranking=tuple(ranking),
        curve=tuple(Tradeoff(total - n, finite_or_none(curve[n].error)) for n in sorted(curve)),
        exclude=nodes_to_exclude(study, culprits),
        runs=study.runs,
    )


def worst(study: Study, measured: Quantisation) -> Quantisation:
    """With no limit to meet: the few that move the outputs most, none of them a culprit."""
    if not study.counted:
        return measured
    values, effect = study.values(study.everything), study.effect_on_worst({}, study.everything, {})
    ranking = EffectQueue(likeliest_first(study.counted, values), effect, lambda _: 1.0)
    first = [ranking.pop() for _ in study.counted[:_RANKED_WITH_NO_LIMIT]]
    first.sort(key=lambda q: -ranking.effects[q])
    infos = (
        with_cause(_info(study, q, ranking.effects[q], culprit=False), q, values[q]) for q in first
    )
    return dataclasses.replace(measured, ranking=tuple(infos), runs=study.runs)


def likeliest_first(
    quantisers: Sequence[Quantiser], values: Mapping[Quantiser, Values]
) -> list[Quantiser]:
    """By local error. That only saves runs: the ranking itself is by effect."""
    return sorted(quantisers, key=lambda q: -min(1.0, values[q].error()))


def nodes_to_exclude(study: Study, quantisers: Sequence[Quantiser]) -> tuple[str, ...]:
    """The float model's nodes that a quantiser must leave alone, for these pairs not to appear."""
    graph = study.graph
    nodes = {index for quantiser in quantisers for index in quantiser.readers}
    if graph.model.producer_name == _ORT_QUANTISER:  # It quantises what a node gives, too.
        for pair in (p for q in quantisers if not q.is_weight for p in q.pairs):
            nodes.update(graph.consumers.get(pair.result, ()))
            if pair.source in graph.producer:
                nodes.add(graph.producer[pair.source])
    names = (study.twin_of(i).name for i in sorted(nodes - graph.quantizers - graph.derived))
    return tuple(dict.fromkeys(n for n in names if n in (study.original or graph).index))


def measurements(loss: Loss, limit: Limit) -> tuple[Measurement, ...]:
    def state(error: float) -> str:
        if limit.max_error is None:
            return "unjudged"
        return "right" if error <= limit.max_error else "wrong"

    return tuple(Measurement(n, state(e), finite_or_none(e)) for n, e in loss.errors.items())


def _info(study: Study, quantiser: Quantiser, effect: float, *, culprit: bool) -> QuantiserInfo:
    graph = study.graph
    near = list(quantiser.layers)  # The nodes whose module it may be given, the best first.
    if not quantiser.is_weight and quantiser.source in graph.producer:
        near.append(graph.producer[quantiser.source])
    near += quantiser.readers
    scopes = (scope_of(study.twin_of(i)) or scope_of(graph.nodes[i]) for i in near)
    return QuantiserInfo(
        name=quantiser.name,
        tensor=quantiser.source,
        role="weight" if quantiser.is_weight else "activation",
        dtype=quantiser.grid.dtype.name,
        per=quantiser.grid.per,
        effect=effect,
        culprit=culprit,
        scope=next(filter(None, scopes), ""),
        readers=tuple(graph.nodes[index].name for index in quantiser.readers),
    )
