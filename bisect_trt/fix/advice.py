"""What to do about a finding. `fix` is promised only where one of its remedies applies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.findings import Finding, NodeInfo
from bisect_trt.definitions import defined_nodes
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.bodies import with_inner_names
from bisect_trt.fix.draft import Drafter
from bisect_trt.fix.general.quantised import QUANTISERS
from bisect_trt.fix.optimisers import guilty_optimisers
from bisect_trt.fix.random_draws import unrecordable
from bisect_trt.fix.split.partition import Partition
from bisect_trt.fix.suggest import changes_of, is_race, names_in
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.sized import SIZED_BY_DATA
from bisect_trt.graph.types import is_standard
from bisect_trt.numerics.evaluation import Question
from bisect_trt.session.start import Session
from bisect_trt.trial import Trial

_BUNDLE = "`--bundle DIR` writes a bug report."
CONVERT_THE_FLOAT_MODEL = (
    "This model is quantised dynamically, and the better way is to give the float model to "
    "`bisect-trt fix --fp16`: a fix of this one keeps all of its error and none of its speed."
)
_INTEGER_OPERATORS = ("QLinear", "MatMulInteger", "ConvInteger", "DynamicQuantize", "QGemm")
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def advise(model: WholeModel, session: Session, record: Record) -> None:
    """Completes the next step of each finding that names nodes."""
    problem, engine = model.problem, session.engine
    for fault in record.faults:
        finding = record.finding(fault)
        if finding.kind == "model" and (said := _index_out_of_range(fault)):
            record.keep(replace(fault, advice=said))
        if not finding.nodes or finding.kind in ("model", "export", "precision", "tactic"):
            continue
        if fault.right_on:
            continue  # Another version is the better way out.
        steps = list(at_the_source(finding, problem.graph, engine))
        with contextlib.suppress(InconclusiveError):  # The verdict stands without it.
            is_wanted = engine.kind.has_optimizers and not problem.to_cure
            if is_wanted and (names := guilty_optimisers(fault, finding)):
                steps.append(
                    f"ONNX Runtime's {listing(names)} does this: give InferenceSession "
                    f"`disabled_optimizers={names!r}` (built and checked)."
                )
        if not steps or finding.hidden_by or finding.triggered_by or finding.shapes:
            steps.append(finding.next_step)
        with contextlib.suppress(InconclusiveError):  # Checking a remedy takes the reference.
            if not problem.to_cure:  # Under `fix`, the search for a remedy will tell.
                steps.append(_what_fix_can_do(fault, problem, session, record))
        steps.append(_BUNDLE)
        record.keep(replace(fault, advice=" ".join(filter(None, steps))))


def at_the_source(finding: Finding, graph: Graph, engine: EngineInfo) -> Iterator[str]:
    """How to export or quantise the model so that the engine does not refuse it."""
    if finding.kind != "unsupported":
        return
    integers = any(node.op_type.startswith(_INTEGER_OPERATORS) for node in finding.nodes)
    if integers and engine.kind.trtexec and is_quantised_dynamically(graph):
        yield CONVERT_THE_FLOAT_MODEL
    domains = {node.name: node.domain for node in all_nodes(graph.nodes)}
    steps = [_for_node(node, domains.get(node.name, ""), engine) for node in finding.nodes]
    steps += _for_a_plugin(finding, graph, engine)
    yield from dict.fromkeys(filter(None, steps))


def is_quantised_dynamically(graph: Graph) -> bool:
    return any(node.op_type.startswith("DynamicQuantize") for node in all_nodes(graph.nodes))


def _for_a_plugin(finding: Finding, graph: Graph, engine: EngineInfo) -> Iterator[str]:
    """Only the parser can miss a plugin, and no library of the user's has one of NVIDIA's."""
    if finding.cause != "parse error":
        return
    names, defined = set(names_in(finding)), {node.op_type for node in defined_nodes(graph)}
    for node in all_nodes(graph.nodes):
        if node.name not in names or is_standard(node) or node.domain == "com.microsoft":
            continue
        is_nvidias = node.op_type.endswith("_TRT") or node.op_type.startswith("TRT_")
        if not engine.kind.takes_plugins or "plugins" in engine.lacks:
            yield f"{engine.title} takes no plugins."
        elif not is_nvidias:
            yield f"If {node.op_type} is a plugin, give its library with --plugins."
        if node.op_type not in defined and not node.op_type.startswith("TRT_"):
            yield f"Say what {node.op_type} computes with --definitions, and `fix` can replace it."


def _for_node(node: NodeInfo, domain: str, engine: EngineInfo) -> str:
    if node.supporting or not engine.kind.trtexec:  # These are TensorRT's limits.
        return ""
    if node.op_type.startswith(_INTEGER_OPERATORS):
        return "Quantise statically, in the QDQ format: TensorRT takes no integer operators."
    if node.op_type in QUANTISERS:
        types = {tensor.dtype for tensor in (*node.inputs, *node.outputs)}
        if "int32" in types:
            return "Quantise with the bias left in float (`QuantizeBias: False` in ONNX Runtime)."
        return "Quantise symmetrically, to INT8 and not UINT8." if "uint8" in types else ""
    if domain == "com.microsoft":
        return f"{node.op_type} is ONNX Runtime's own: export the model without its optimiser."
    if node.op_type in SIZED_BY_DATA:
        return f"The size of {node.op_type}'s result depends on the data: do that step afterwards."
    return ""


def _what_fix_can_do(fault: Fault, problem: Problem, session: Session, record: Record) -> str:
    finding, graph = record.finding(fault), problem.graph
    trial = _whole(fault, record)
    if trial.expected.survey.gaps or unrecordable(graph) or problem.unhonoured:
        return ""  # No fix could be verified.
    if is_race(finding):
        return (
            "`bisect-trt fix` can try barriers between these nodes, wherever this pattern recurs."
        )
    if finding.hidden_by or finding.cured_by or finding.kind == "fusion":
        return "`bisect-trt fix` can try to avoid it with the same inputs and outputs."
    drafter = Drafter(problem, session, trial.expected.facts)
    drafter.learn([finding])
    names = names_in(finding)
    remedies = changes_of(with_inner_names(graph), names)
    if finding.cause == "parse error":  # Out of its branch, the node would be refused as well.
        remedies = [remedy for remedy in remedies if remedy.names == names]
    if remedy := next((each for each in remedies if drafter.problem((each,))), None):
        return f"`bisect-trt fix` can try to {drafter.words((remedy,))[0]}."
    steps = []
    if finding.cause != "parse error" and not _is_sized_by_data(finding):
        steps.append(
            "`bisect-trt fix` knows no other form of it, and can only try to stop fusion there."
        )
    if can_split([finding], trial):
        steps.append("`bisect-trt fix --split` can leave it to ONNX Runtime.")
    if can_pad([finding]):
        steps.append("`bisect-trt fix --pad-nms ROWS` can give it padded rows, in one engine.")
    return " ".join(steps)


def _whole(fault: Fault, record: Record) -> Trial:
    """A later finding's trial has the earlier ones cut away."""
    whole = (c.trial for c in record.faults if len(c.trial.nodes) == len(c.trial.graph.nodes))
    return next(whole, fault.trial)


def _is_sized_by_data(finding: Finding) -> bool:
    return any(node.op_type in SIZED_BY_DATA for node in finding.nodes)


def can_split(findings: Sequence[Finding], trial: Trial) -> bool:
    """Whether ONNX Runtime runs these nodes, and anything is left for the engine without them."""
    graph, survey = trial.graph, trial.expected.survey
    names = {(*node.inside, node.name)[0] for finding in findings for node in finding.nodes}
    nodes = {graph.index[name] for name in names if name in graph.index}
    return bool(nodes) and Partition(graph, nodes, survey).is_possible


def can_pad(findings: Sequence[Finding]) -> bool:
    nodes = (node for finding in findings for node in finding.nodes)
    return any(node.op_type == "NonMaxSuppression" and not node.inside for node in nodes)


def _index_out_of_range(fault: Fault) -> str:
    graph, expected = fault.trial.graph, fault.trial.expected
    node = graph.nodes[min(fault.nodes)] if fault.nodes else None
    if node is None or node.op_type not in _INDEXING:
        return ""
    values = expected.ask(node.input[:2], Question()).tensors
    if not all(name in values for name in node.input[:2]):
        return ""
    shape, indices = values[node.input[0]].shape, values[node.input[1]]
    stated = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type.endswith("ND"):
        rows = np.moveaxis(indices, -1, 0) if indices.ndim else ()
        by_axis = dict(enumerate(rows, stated.get("batch_dims", 0)))
    else:
        by_axis = {stated.get("axis", 0): indices}
    for axis, used in by_axis.items():
        if -len(shape) <= axis < len(shape):
            beyond = np.asarray(used)[(used >= shape[axis]) | (used < -shape[axis])]
            if beyond.size:
                return (
                    f"The index {beyond.flat[0]} in {node.input[1]} is out of range: axis {axis} "
                    f"of {node.input[0]} has {shape[axis]} entries. Check the input that it "
                    "comes from, and that no sequence is longer than the model allows."
                )
    return ""
