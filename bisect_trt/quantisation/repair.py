"""Gets the accuracy back with the least loss of speed, and judges that on other samples.

Better scales come first, then scales per channel, since neither slows the engine. Then go all the
pairs that no layer needs, and last whole layers. No pair is ever added or moved.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from bisect_trt.core.findings import Recovery, finite_or_none
from bisect_trt.graph.index import Graph
from bisect_trt.quantisation.blame import likeliest_first
from bisect_trt.quantisation.held_out import Repair, cautious_plans
from bisect_trt.quantisation.loss import Limit
from bisect_trt.quantisation.quantisers import Quantiser, find_quantisers, helps_fusion, operands
from bisect_trt.quantisation.ranking import fewest
from bisect_trt.quantisation.scales import better_scale, per_channel
from bisect_trt.quantisation.study import Study
from bisect_trt.quantisation.variants import Plan

_COST_OF_A_FUSION = 0.5  # In layers. An embedding table counts for the same.


def repairs(study: Study) -> Iterator[Repair[Plan]]:
    """Plans that meet the limit on the reference, each more cautious than the one before."""
    return cautious_plans(
        study.everything, study.limit, functools.partial(choose, study), study.loss
    )


def recovery_of(study: Study, repair: Repair[Plan]) -> Recovery:
    plan, graph = repair.plan, study.graph
    own = [q for q in study.quantisers if not q.is_bias]
    own.sort(key=lambda q: q.is_weight)
    grids = {q: grid for q in own if (grid := plan.get(q)) is not None}
    removed = tuple(q.name for q in own if q in plan and q not in grids)
    layers, left = operands(own), layers_left(study, plan)
    unseen = repair.held_out_loss
    return Recovery(
        quantisers=len(own),
        quantisers_left=len(own) - len(removed),
        layers=len(layers),
        layers_left=len(left),
        error=finite_or_none(repair.loss.error),
        chosen_on=len(repair.chosen_on),
        held_out=len(repair.held_out),
        held_out_error=None if unseen is None else finite_or_none(unseen.error),
        rescaled=tuple(q.name for q, grid in grids.items() if grid.per == q.grid.per),
        per_channel=tuple(q.name for q, grid in grids.items() if grid.per != q.grid.per),
        removed=removed,
        float_layers=tuple(graph.nodes[index].name for index in layers if index not in left),
    )


def recounted(recovery: Recovery, planned: Graph, final: Graph) -> Recovery:
    """A remedy for a fault of the engine may have taken more out of quantisation."""

    def survey(graph: Graph) -> tuple[int, dict[str, int]]:
        own = [q for q in find_quantisers(graph) if not q.is_bias]
        return len(own), {graph.nodes[i].name: len(each) for i, each in operands(own).items()}

    (before, had), (after, has) = survey(planned), survey(final)
    lost = [n for n in had if has.get(n, 0) < had[n] and n not in recovery.float_layers]
    return dataclasses.replace(
        recovery,
        quantisers_left=max(recovery.quantisers_left - before + after, 0),
        layers_left=recovery.layers_left - len(lost),
        float_layers=(*recovery.float_layers, *lost),
    )


def choose(study: Study, samples: Sequence[int], limit: Limit) -> Plan | None:
    """None if not even float meets the user's limit."""
    if limit.allows(study.loss_at_worst({}, samples)):
        return {}
    everything = in_float(study, {}, study.counted)
    if not limit.allows(study.loss_at_worst(everything, samples)):
        return everything if study.limit.allows(study.loss(everything, samples)) else None
    values = study.values(samples)
    ordered = likeliest_first(study.counted, values)
    plan: Plan = {}
    for remedy in (better_scale, per_channel):
        grids = {q: grid for q in ordered if (grid := remedy(study.variants, q, values[q]))}
        plan = {**plan, **_helpful(study, grids, plan, samples)}
        if limit.allows(study.loss_at_worst(plan, samples)):
            return _fewest_new_scales(study, plan, samples, limit)

    needed = [q for q in ordered if _pays(study, q)]
    without_spare = in_float(study, plan, [q for q in ordered if q not in needed])
    if limit.allows(study.loss_at_worst(without_spare, samples)):
        return without_spare
    return _remove_fewest(study, without_spare, needed, samples, limit)


def in_float(study: Study, plan: Plan, removed: Collection[Quantiser]) -> Plan:
    """Removes these, and those that then serve only layers which run in float.

    A layer needs both of its operands quantised. A weight without a quantised partner is kept only
    where it never had one, as in a model whose weights alone are quantised.
    """
    gone = {*removed, *(q for q, grid in plan.items() if grid is None)}
    slow = {layer for quantiser in gone for layer in quantiser.layers}
    idle = [q for q in study.quantisers if q.layers and slow.issuperset(q.readers)]
    return {**plan, **dict.fromkeys((*removed, *idle))}


def layers_left(study: Study, plan: Plan) -> list[int]:
    """The layers whose quantisers are all still there."""
    served = operands(study.quantisers)
    return [i for i, own in served.items() if all(plan.get(q, q.grid) is not None for q in own)]


def _pays(study: Study, quantiser: Quantiser) -> bool:
    """Whether it saves time or memory. Any other pair only adds a kernel and an error."""
    graph = study.graph
    is_table = quantiser.is_weight and any(
        graph.nodes[index].op_type == "Gather" for index in quantiser.readers
    )
    return bool(quantiser.layers) or is_table or helps_fusion(graph, quantiser)


def _helpful(study: Study, grids: Plan, plan: Plan, samples: Sequence[int]) -> Plan:
    """Those new grids that do less harm at the outputs. Clipping an outlier can do more."""
    if not grids:
        return {}
    before = study.effect_on_worst(plan, samples, plan)
    after = study.effect_on_worst(plan, samples, grids)

    def among(group: list[Quantiser]) -> list[Quantiser]:
        if after(group) < before(group):
            return group
        half = len(group) // 2
        return among(group[:half]) + among(group[half:]) if half else []

    kinds = ([q for q in grids if q.is_weight == weight] for weight in (True, False))
    return {q: grids[q] for kind in kinds if kind for q in among(kind)}


def _fewest_new_scales(study: Study, plan: Plan, samples: Sequence[int], limit: Limit) -> Plan:
    """An activation keeps its own scale if it can, since that was calibrated on more data."""
    weights = {q: grid for q, grid in plan.items() if q.is_weight}

    def only(changed: Sequence[Quantiser]) -> Plan:
        return {**weights, **{q: plan[q] for q in changed}}

    if limit.allows(study.loss_at_worst(weights, samples)):
        return weights
    needed = fewest(
        [q for q in plan if not q.is_weight],
        lambda changed: study.effect_on_worst(only(changed), samples, {}),
        lambda changed: study.loss_at_worst(only(changed), samples),
        limit,
    )
    return only(needed.items)


def _remove_fewest(
    study: Study, plan: Plan, quantisers: Sequence[Quantiser], samples: Sequence[int], limit: Limit
) -> Plan:
    removal = fewest(
        quantisers,
        lambda removed: study.effect_on_worst(in_float(study, plan, removed), samples, plan),
        lambda removed: study.loss_at_worst(in_float(study, plan, removed), samples),
        limit,
        cost=lambda quantiser: len(quantiser.layers) or _COST_OF_A_FUSION,
    )
    return in_float(study, plan, removal.items)
