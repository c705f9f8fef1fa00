"""The terminal's rows for one finding."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence

from rich.text import Text

from bisect_trt.core.findings import Finding, Measurement, NodeInfo, TensorInfo, has_evidence
from bisect_trt.report import tables
from bisect_trt.report import text as words
from bisect_trt.report.layout import Row, first_lines, labelled, text
from bisect_trt.report.repeats import said_once

_GIVEN = Measurement("(the reference's values)", "right", 0.0)
_LONGEST_MESSAGE = 320
_LONGEST_OPERATOR = 100
_LONGEST_LIST = 200
_LONGEST_PATH = 100
_MOST_NODES = 4
_MOST_TYPES = 5


class Detail(enum.IntEnum):
    """How much is told of a finding. The more findings a report has, the less each one gets."""

    BRIEF = 0
    MEDIUM = 1
    FULL = 2


def finding_rows(finding: Finding, detail: Detail, width: int) -> Iterator[Row]:
    yield from _what_and_where(finding)
    if finding.message and finding.kind in ("unsupported", "model", "tactic"):
        yield "Error", [_message(finding.message)]
    if detail is not Detail.BRIEF:
        yield from _measured(finding, detail, width)
    for label, lines in words.circumstances(finding):
        yield label, [text(line) for line in lines]
    if detail is Detail.FULL or not finding.proven:
        yield "Proof", _proof(finding, width)
    yield "Versions", first_lines(words.versions(finding), 8, "versions")
    if detail is not Detail.BRIEF:
        yield "Also", first_lines(said_once(finding.remarks, "remarks"), 3, "remarks")


def rows_once_fixed(finding: Finding, width: int) -> Iterator[Row]:
    """After a model was written, a finding only tells what was wrong."""
    yield from _what_and_where(finding)
    if finding.shapes:
        yield "Shapes", [text(finding.shapes.summary)]
    if not finding.proven:
        yield "Proof", _proof(finding, width)


def _what_and_where(finding: Finding) -> Iterator[Row]:
    nodes = finding.nodes
    yield "Kind", [text(words.kind_in_words(finding))]
    modules = dict.fromkeys(map(words.module_and_line, nodes))
    yield "Module", first_lines([module for module in modules if module], 4, "nodes")
    bodies = dict.fromkeys(" > ".join(node.inside) for node in nodes if node.inside)
    yield "Inside", first_lines(list(bodies), 4, "nodes")
    yield "Node" if len(nodes) == 1 else "Nodes", _nodes(nodes)


def _measured(finding: Finding, detail: Detail, width: int) -> Iterator[Row]:
    if finding.output_errors:
        groups = [("", finding.output_errors, "output_errors")]
        # If the nodes were never built alone, the errors are the whole model's and have no inputs.
        if finding.input_errors or has_evidence(finding, "cut_fails"):
            inputs = ("in  ", finding.input_errors or (_GIVEN,), "input_errors")
            groups = [inputs, ("out ", finding.output_errors, "output_errors")]
        yield "Error", tables.errors(groups, 3, width)
    if finding.worst_elements:
        yield "Worst", _worst(finding, 3 if detail is Detail.FULL else 1)
    if detail is not Detail.FULL:
        return
    if len(finding.path) > 1:
        yield "Path", [_path(finding.path)]
    if finding.fusion and (len(finding.nodes) > 1 or len(finding.fusion) > 1):
        yield "Fusion", tables.fusion(finding.fusion, {node.name for node in finding.nodes}, width)


def _message(message: str) -> Text:
    if len(message) <= _LONGEST_MESSAGE:
        return text(message)
    rest = text(f" ... (more {words.where('message')})", "dim")
    return text(_shortened(message, _LONGEST_MESSAGE)) + rest


def _shortened(content: str, most: int) -> str:
    """Cut at a space if it has one, so that no half of a name is shown."""
    return content[: most + 1].rsplit(" ", 1)[0]


def _proof(finding: Finding, width: int) -> list[Text]:
    lines = []
    for item in words.proof(finding):
        answer = text("yes", "green") if item.holds else text("no", "yellow")
        lines += labelled(answer, [text(item.detail)], len("yes "), width)
    return lines


def _path(path: Sequence[Measurement]) -> Text:
    steps = [f"{step.tensor} ({words.error_of(step)})" for step in path]
    if len(path) > 3 and sum(len(step.tensor) for step in path) >= _LONGEST_PATH:
        steps[1:-1] = [f"{len(path) - 2} more, {words.where('path')}"]
    return text("the error on its way to an output: ", "dim") + text(" > ".join(steps))


def _nodes(nodes: Sequence[NodeInfo]) -> list[Text]:
    if len(nodes) == 1:
        (node,) = nodes
        takes = _types(node.inputs) or "nothing"
        return [_node(node), text(f"takes {takes}; gives {_types(node.outputs)}", "dim")]
    described = nodes if len(nodes) <= _MOST_NODES else nodes[:1]
    lines = [_node(node) + text(f"  gives {_types(node.outputs)}", "dim") for node in described]
    if others := nodes[len(described) :]:
        lines.append(text(_other_nodes([node.name for node in others])))
    return lines


def _node(node: NodeInfo) -> Text:
    operator = words.operator(node)
    if len(operator) > _LONGEST_OPERATOR:
        operator = f"{_shortened(operator, _LONGEST_OPERATOR)} (more {words.where('nodes')})"
    return Text.assemble(text(node.name, "bold"), "  ", text(operator))


def _other_nodes(names: Sequence[str]) -> str:
    whole = ", ".join(names)
    if len(whole) < _LONGEST_LIST:
        return f"and {whole}"
    path = words.shared_path(names)
    short = ", ".join(name.removeprefix(path) for name in names)
    if len(short) < _LONGEST_LIST:
        return f"and under {path} the nodes {short}"
    return words.more(len(names), "nodes", f"up to {names[-1]}")


def _types(tensors: Sequence[TensorInfo]) -> str:
    shown = ", ".join(map(words.type_of, tensors[:_MOST_TYPES]))
    if len(tensors) > _MOST_TYPES:
        return f"{shown} and {len(tensors) - _MOST_TYPES} more"
    return shown


def _worst(finding: Finding, most: int) -> list[Text]:
    lines = []
    for element in finding.worst_elements[:most]:
        place = f"at {list(element.index)} " if element.index else ""
        lines.append(f"{place}expected {element.expected}, got {element.actual}")
    if (count := finding.wrong_elements) is not None:
        lines.append(f"{words.counted(count, 'wrong element')} in all")
    return [text(line) for line in lines]
