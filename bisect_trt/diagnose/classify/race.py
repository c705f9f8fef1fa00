"""For a fault that differs from run to run in a large model: where the runs first part."""

from __future__ import annotations

import dataclasses

from bisect_trt.diagnose.classify.wrong_values import Circumstances
from bisect_trt.diagnose.explain import describe, wording
from bisect_trt.diagnose.locate.locator import Lead
from bisect_trt.diagnose.locate.races import RaceSearch, compare_runs, is_large
from bisect_trt.diagnose.locate.triggers import victim_of
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.diagnose.reduce.isolate import isolate
from bisect_trt.findings import Evidence, Finding
from bisect_trt.trial.trial import Observation, Trial

_MOST_NAMED = 48


def settle(
    trial: Trial, observation: Observation, about: Circumstances, record: Record, leads: list[Lead]
) -> bool:
    """Records the fault if it needs the whole model. If a cut shows it, that goes into `leads`."""
    if not is_large(trial):
        return False
    record.step("locate")
    search = RaceSearch(trial, victim_of(trial, observation.symptom.wrong))
    if not search.find_block():
        return False
    _announce(search, record)
    record.step("cut out")
    search.prefetch_narrowing()
    lead = Lead(frozenset(search.suspects), search.target, growth=1)
    if isolate(trial, lead, observation.outcome.layers, (), ()) is not None:
        leads.append(lead)
        return False
    record.step("locate")
    search.narrow()
    _announce(search, record)
    if len(search.suspects) > _MOST_NAMED:
        return False

    finding = _finding(search, observation, about)
    number = record.add(
        Fault(finding, trial, None, frozenset(search.suspects), observation, search.moved),
        "diverge",
    )
    record.step("explain")
    if cure := next((name for name in search.hiders if _cures(trial, name)), None):
        finding = dataclasses.replace(finding, hidden_by=(cure,))
        record.amend(
            number, hidden_by=(cure,), **wording.of_divergence(finding, trial.context.engine)
        )
    return True


def _announce(search: RaceSearch, record: Record) -> None:
    record.suspects([search.trial.graph.nodes[index].name for index in sorted(search.suspects)])


def _cures(trial: Trial, mark: str) -> bool:
    seen = compare_runs(trial, [mark])
    return seen is not None and not seen.moved and not trial.observe([mark]).symptom


def _finding(search: RaceSearch, observation: Observation, about: Circumstances) -> Finding:
    trial, target = search.trial, search.target
    nodes = describe.node_infos(trial, search.suspects)
    apart = f", by {search.moved[target].error:.2g}" if target in search.moved else ""
    finding = Finding(
        "nondeterministic",
        proven=False,
        nodes=nodes,
        first_bad_tensor=target,
        affected_outputs=tuple(observation.symptom.wrong),
        output_errors=describe.measurements(observation.comparisons),
        evidence=(
            Evidence(
                "runs_part_here",
                True,
                f"what goes in is the same in every run, and what comes out differs{apart}",
            ),
            Evidence("cut_fails", False, "no cut shows it: it needs the whole model"),
        ),
        fusion=describe.fusion_around(
            "your engine (wrong)", observation.outcome.layers, {node.name for node in nodes}
        ),
        rate=about.rate,
        shapes=about.shapes,
        remarks=("Marks inside these nodes hide the fault, so some may be bystanders.",)
        * bool(search.hiders and len(nodes) > 1),
    )
    return dataclasses.replace(finding, **wording.of_divergence(finding, trial.context.engine))
