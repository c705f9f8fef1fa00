"""The terminal's rows for one finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from bisect_trt.findings import Finding, Measurement, NodeInfo, TensorInfo, has_evidence
from bisect_trt.report import cells
from bisect_trt.report import text as words
from bisect_trt.report.cells import Row, first_lines, lines, text
from bisect_trt.report.prefix import Prefix

_GIVEN = Measurement("(given the reference's values)", "right", 0.0)
_LONGEST_MESSAGE = 320
_LONGEST_NODE = 140
_LONGEST_LIST = 200
_LONGEST_PATH = 100
_MOST_NODES = 4
_MOST_TYPES = 5


def finding_rows(finding: Finding, several: bool, brief: bool, width: int) -> Iterator[Row]:
    """One of `several` findings gets fewer rows, and fewer still if it is to be `brief`."""
    yield "Kind", text(words.standing(finding))
    if finding.nodes:
        yield "Node" + "s" * (len(finding.nodes) > 1), _nodes(finding.nodes)
    if finding.message and finding.kind in ("unsupported", "model", "tactic"):
        yield "Error", _message(finding.message)
    if finding.output_errors and not brief:
        groups = [("", finding.output_errors, "output_errors")]
        # With no cut, its errors are those of the whole model, on inputs that nobody gave.
        if finding.input_errors or has_evidence(finding, "cut_fails"):
            inputs = ("in  ", finding.input_errors or (_GIVEN,), "input_errors")
            groups = [inputs, ("out ", finding.output_errors, "output_errors")]
        yield "Error", cells.errors(groups, 3)
    if finding.worst_elements and not brief:
        yield "Worst", _worst(finding, 1 if several else 3)
    if len(finding.path) > 1 and not several:
        yield "Path", _path(finding.path)
    if finding.fusion and not several and (len(finding.nodes) > 1 or len(finding.fusion) > 1):
        yield "Fusion", cells.fusion(finding.fusion, {node.name for node in finding.nodes}, width)
    for label, said in words.circumstances(finding):
        yield label, lines(said)
    if not finding.proven or (finding.evidence and not several):
        yield "Proof", _proof(finding)
    if finding.versions:
        yield "Versions", first_lines(words.versions(finding), 8, "versions")
    if finding.remarks and not brief:
        yield "Also", first_lines(finding.remarks, 3, "remarks")
    yield "Next", text(finding.next_step, "bold")


def _message(message: str) -> Text:
    if len(message) <= _LONGEST_MESSAGE:
        return text(message)
    rest = text(f" ... (more {words.where('message')})", "dim")
    return text(message[:_LONGEST_MESSAGE].rstrip()) + rest


def _proof(finding: Finding) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(width=3, no_wrap=True)
    table.add_column(overflow="fold")
    for item in words.proof(finding):
        table.add_row(
            text("yes", "green") if item.holds else text("no", "yellow"), text(item.detail)
        )
    return table


def _path(path: Sequence[Measurement]) -> Text:
    prefix = Prefix.of(step.tensor for step in path)
    steps = [f"{prefix.short(step.tensor)} ({words.error_of(step)})" for step in path]
    if len(path) > 3 and sum(len(prefix.short(step.tensor)) for step in path) >= _LONGEST_PATH:
        first, last = (f"{s.tensor} ({words.error_of(s)})" for s in (path[0], path[-1]))
        return text(f"{first} > {len(path) - 2} more, {words.where('path')} > {last}")
    return lines([" > ".join(steps), *(text(line, "dim") for line in prefix.legend)])


def _nodes(nodes: Sequence[NodeInfo]) -> Text:
    shown = []
    for node in nodes if len(nodes) <= _MOST_NODES else nodes[:1]:
        line = Text.assemble(text(node.name, "bold"), "  ", text(words.operator(node)))
        if len(nodes) > 1:
            line.append(text(f"  > {_types(node.outputs)}", "dim"))
            line.truncate(_LONGEST_NODE, overflow="ellipsis")
        shown.append(line)
    if len(nodes) == 1:
        shown.append(text(f"{_types(nodes[0].inputs)} > {_types(nodes[0].outputs)}"))
    elif len(nodes) > _MOST_NODES:
        shown += _other_nodes([node.name for node in nodes[1:]])
    origins = [text(f"in {o}", "dim") for o in dict.fromkeys(map(words.origin, nodes)) if o]
    return lines([*shown, *[first_lines(origins, 4, "nodes")] * bool(origins)])


def _other_nodes(names: Sequence[str]) -> list[Text]:
    prefix = Prefix.of(names)
    if len(listed := ", ".join(map(prefix.short, names))) < _LONGEST_LIST:
        return [text(listed), *(text(line, "dim") for line in prefix.legend)]
    return [text(words.more(len(names), "nodes", f"to {names[-1]}"))]


def _types(tensors: Sequence[TensorInfo]) -> str:
    rest = f" and {len(tensors) - _MOST_TYPES} more" * (len(tensors) > _MOST_TYPES)
    return ", ".join(map(words.type_of, tensors[:_MOST_TYPES])) + rest


def _worst(finding: Finding, most: int) -> Text:
    shown = [
        f"{list(element.index)} expected {element.expected}, got {element.actual}"
        for element in finding.worst_elements[:most]
    ]
    if (count := finding.wrong_elements) is not None:
        shown[-1] += f"  ({words.counted(count, 'wrong element')})"
    return lines(shown)
