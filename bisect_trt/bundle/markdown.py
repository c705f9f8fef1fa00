"""The bundle's report, under the headings of NVIDIA's issue form."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.explain.describe import node_infos, worst_elements
from bisect_trt.report.text import counted, number, origin, printable, type_of, versions
from bisect_trt.trial import Observation, Trial

_MOST_NODES = 40
# A path in an engine's error, as a plugin may print one.
_PATH = re.compile(r"(?<![\w/:.])(?:[A-Za-z]:\\|/)[^\s'\":,()]*[/\\][^\s'\":,()]+")
_CACHE = " `bad.timing` is a timing cache that makes the builder pick the wrong tactic on this GPU."


def report(
    finding: Finding,
    trial: Trial,
    seen: Observation,
    environment: Mapping[str, str],
    commands: Mapping[str, str],
    remains: Sequence[str],
    *,
    verified: bool,
    anonymous: bool,
) -> str:
    """Describes the bundle's own model, so it names nothing that anonymising removed."""
    nodes = [
        f"{', '.join(map(type_of, node.outputs))} = {node.op_type}"
        f"({', '.join(map(type_of, node.inputs))}) "
        + " ".join(f"{key}={value}" for key, value in node.attributes.items())
        for node in node_infos(trial, trial.nodes - trial.graph.literals)
    ]
    if rest := nodes[_MOST_NODES:]:
        nodes[_MOST_NODES:] = [f"and {len(rest)} more, in model.onnx"]
    observed = []
    if seen.outcome.failed:
        said = _PATH.sub("PATH", seen.outcome.message) if anonymous else seen.outcome.message
        observed.append(f"{seen.outcome.status.value}: {said}"[:2000])
    for name, wrong in seen.symptom.wrong.items():
        count, elements = worst_elements(wrong)
        found = wrong.comparison
        elements_wrong = "another shape" if count is None else counted(count, "wrong element")
        observed.append(
            f"{name}: {elements_wrong}, error {number(found.error)} "
            f"(rounding: {number(found.noise)})"
        )
        observed += [
            f"  {list(e.index)} expected {e.expected}, got {e.actual}" for e in elements[:3]
        ]
    facts = [f"{key}: {value}" for key, value in environment.items()]
    facts += versions(finding)
    wrong_tactics = {tactic.wrong for tactic in finding.tactics}
    layers = (layer for layer in seen.outcome.layers if layer.tactic in wrong_tactics)
    observed += [f"with the tactic {name}" for name in dict.fromkeys(x.tactic for x in layers)]
    facts += [f"{name}, as the engine has it: {kind}" for name, kind in seen.outcome.types.items()]
    checked = "It did so" if verified else "**It did not fail**"
    kinds = ", ".join(change.kind for change in finding.cured_by)
    needs = f", as this file saves them ({kinds})" if kinds else ""
    cache = _CACHE if trial.experiment.keeps_cache else ""
    sections = [
        "## Description",
        f"A fault of the kind `{finding.kind}`, in these nodes{needs}:",
        _block(nodes),
        "Against ONNX Runtime with its optimiser off, the engine gives:",
        _block(observed),
        "## Environment",
        _block(facts),
        "## Relevant Files",
        "`model.onnx`; its inputs as `inputs.npz`, `inputs.json` and `input_N.bin`; the right "
        "outputs as `expected.npz` and `expected.json`." + cache,
        "## Steps To Reproduce",
        _block(["python reproduce.py"]),
        f"The script exits with 1 while the bug exists. "
        f"{checked} in a fresh process when this was written.",
    ]
    origins = [f"{node.op_type}: {origin(node)}" for node in finding.nodes if node.source]
    if origins and not anonymous:
        sections += ["## Where the nodes come from", _block(origins)]
    for tool, command in commands.items():
        sections += [f"With {tool}:", _block([command])]
    if remains:
        sections += ["## What remains of the original model", _block(remains)]
    return "\n\n".join(sections) + "\n"


def _block(lines: Sequence[str]) -> str:
    """Indented, so that no text from a model can close the block."""
    return "\n".join(f"    {printable(line).rstrip()}" for line in lines)
