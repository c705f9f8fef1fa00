"""NonMaxSuppression with a fixed number of rows and a count, so that one engine can hold it.

That changes the model's outputs, so it is no remedy like the others. Every later node must treat
the rows one by one. The padded model is also held to the original on the reference, and is then a
problem of its own.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from bisect_trt.core.findings import Attempt, Fix
from bisect_trt.definitions import selection
from bisect_trt.definitions.selection import OUT, Boxes
from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.record import Record
from bisect_trt.fix.general.fold import Folder
from bisect_trt.fix.general.rows import RowFollower
from bisect_trt.fix.general.rows.step import Count, Sizes, Step, row_axis
from bisect_trt.fix.general.unused import prune
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.graph.annotations import drop_annotations
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.site import Dimensions, NotApplicableError, Site, require
from bisect_trt.graph.sized import picks_rows
from bisect_trt.graph.tensor import (
    FLOAT,
    INT32,
    Tensor,
    concat,
    count_to,
    operand,
    optional,
    vector,
)
from bisect_trt.graph.types import dimensions
from bisect_trt.numerics.evaluation import Question, Tensors
from bisect_trt.session.start import Session

_CLOSE = 1e-4  # What follows may add up in another order when it has more rows.
Rows = dict[str, tuple[int, str]]  # For each padded output: its axis of rows, and its count.


class _CannotPadError(Exception):
    """Says why, as the result of an attempt."""


@dataclass(frozen=True, eq=False)
class Padded:
    solver: Solver
    result: GradedDraft
    rows: int
    outputs: Rows

    def told(self, fix: Fix) -> Fix:
        counts = listing(dict.fromkeys(count for _, count in self.outputs.values()))
        change = f"pad {listing(self.outputs)} with zeros to {self.rows} rows, and add {counts}"
        cost = (
            f"Where the original picks over {self.rows} boxes, its last rows are cut off. "
            "An overlap that equals the threshold to the last bit may be decided the other way."
        )
        return dataclasses.replace(
            fix,
            summary="The padded model agrees with the original on ONNX Runtime, up to its count.",
            changes=(change, *fix.changes),
            costs=(cost, *fix.costs),
            next_step=f"{fix.next_step} Read only as many rows as {counts} says.",
        )


def pad_nms(
    whole: Solver, rows: int, fix: Fix, session: Session, record: Record
) -> tuple[Padded | None, Fix]:
    """The padded model if it passes, and `fix`, which lists the attempt if it does not."""
    record.step("pad")
    try:
        graph, outputs = _Padder(whole, rows).padded()
        samples = [dataclasses.replace(s, expected={}, inner={}) for s in whole.problem.samples]
        problem = dataclasses.replace(
            whole.problem, graph=graph, samples=samples, good=None, engine_file="", actual={}
        )
        own_record = Record(record.budget, parent=record)
        model = diagnose(problem, session.context(graph, own_record), own_record)
        session.engines.budget.check_time()
        solver = Solver(model, session, own_record)
        if (result := solver.solve()) is None:
            raise _CannotPadError(_why_unsolved(solver))
    except _CannotPadError as why:
        attempt = Attempt(f"--pad-nms {rows}", str(why))
        return None, dataclasses.replace(fix, attempts=(*fix.attempts, attempt))
    return Padded(solver, result, rows, outputs), fix


def _why_unsolved(solver: Solver) -> str:
    stuck, graph = set(solver.search.stuck_at), solver.problem.graph
    if left := [
        f"{n.op_type} '{n.name}'" for n in graph.nodes if n.name in stuck and picks_rows(n)
    ]:
        return f"it leaves {listing(left)}, whose size also depends on the data and is not padded"
    last = (each.result for each in reversed(solver.search.attempts))
    return next(last, solver.original.grade.objection)


class _Padder:
    def __init__(self, whole: Solver, rows: int) -> None:
        self._graph, self._rows = whole.problem.graph, rows
        self._checks, self._reference = whole.verifier.inputs, whole.verifier.equivalence
        nodes = (node for node in self._graph.nodes if node.op_type == "NonMaxSuppression")
        self._nodes = {f"{node.output[0]}_count": node for node in nodes}  # By their counts.
        if not self._nodes:
            raise _CannotPadError("the model has no NonMaxSuppression outside an If or a Loop")

    def padded(self) -> tuple[Graph, Rows]:
        outputs = self._outputs_with_rows()
        plain = self._with_rows(self._rows)
        found = self._run(plain, self._checks[0])
        for name, (axis, _) in outputs.items():
            if found[name].shape[axis : axis + 1] != (self._rows,):
                raise _CannotPadError(f"{name} does not have one row for each box")
        editor = self._editor(plain)

        def zeroed(site: Site, name: str) -> str:
            axis, count = outputs[name]
            numbers = count_to(site, self._rows).cast(INT32).on_axis(site.rank(name) - 1 - axis)
            x = Tensor(site, site.element_type(name), name)
            return x.where(numbers < Tensor(site, INT32, count), 0).name

        editor.insert_after(outputs, zeroed)
        for value in editor.model.graph.output:
            if value.name in outputs and dimensions(value.type):
                value.type.tensor_type.shape.dim[outputs[value.name][0]].dim_value = self._rows
        graph = editor.graph()
        for check in self._checks:
            self._compare(graph, outputs, check)
        return graph, outputs

    def _outputs_with_rows(self) -> Rows:
        graph, found = self._graph, {}
        counts = {node.name: count for count, node in self._nodes.items()}

        def picked(step: Step) -> Sizes:
            return Count(counts[step.site.node.name], most=self._rows), 3

        pickers = {graph.index[name] for name in counts}
        known = RowFollower(graph, self._editor(graph)).follow(pickers, picked)
        for name in filter(known.depends_on_picks, graph.outputs):
            if name in known.lost:
                raise _CannotPadError(_why_lost(known.lost[name], name))
            if name not in known.rows:
                raise _CannotPadError(f"{name} does not have one row for each box")
            axis, count = row_axis(known.rows[name])
            found[name] = axis, str(count.source)
        return found

    def _compare(self, padded: Graph, outputs: Rows, check: Input) -> None:
        found, expected = self._run(padded, check), check.trial.expected
        for name, (axis, count) in outputs.items():
            right = expected.values([name])[name]
            if (picked := right.shape[axis]) > self._rows:
                if check.given:
                    raise _CannotPadError(f"{check.setup.sample.label} needs {picked} rows")
                continue
            rows = found[name].take(np.arange(found[count].item()), axis)
            close = _CLOSE * np.abs(np.nan_to_num(right.astype(np.float64))).max(initial=0)
            close *= right.dtype.kind == "f"
            if rows.shape != right.shape or not np.allclose(rows, right, 0, close, equal_nan=True):
                raise _CannotPadError(f"{name} is not the original's on the reference")

    def _run(self, graph: Graph, check: Input) -> Tensors:
        found = self._reference.evaluate(graph, check.trial.experiment.feeds, Question())
        if found.gaps:
            raise _CannotPadError(f"{listing(found.gaps)} cannot take padded rows")
        return found.tensors

    def _with_rows(self, rows: int) -> Graph:
        graph, editor = self._graph, self._editor(self._graph)
        limits = Folder(graph).values(n for node in self._nodes.values() for n in node.input[2:3])
        part = editor.model.graph
        for count, node in self._nodes.items():
            next(each for each in part.node if each.name == node.name).output.append(count)
            part.output.append(helper.make_tensor_value_info(count, INT32, [1]))
        names = {node.name for node in self._nodes.values()}
        done = editor.replace(names, lambda site: _fixed_size(site, rows, limits))
        if left := sorted(names.difference(done)):
            raise _CannotPadError(f"{listing(left)} needs a constant limit, and opset 11")
        behind = graph.written_by(graph.descendants(graph.index[name] for name in names))
        drop_annotations(part, set(behind).difference(graph.outputs), graph)
        prune(part)
        return editor.graph()

    def _editor(self, graph: Graph) -> Editor:
        facts = self._checks[0].trial.expected.facts

        def describe(name: str) -> tuple[int, Dimensions | None]:
            dims = dimensions(graph.types.get(name, onnx.TypeProto()))
            if dims is None and name in facts:
                dims = ("?",) * len(facts[name].shape)
            return graph.element_type(name) or self._graph.element_type(name), dims

        return Editor(graph, describe)


def _why_lost(node: onnx.NodeProto, output: str) -> str:
    where = f"{node.op_type} '{node.name}'"
    if picks_rows(node):
        return f"{where} picks among the boxes again, so the size of {output} depends on the data"
    if node.op_type == "Slice":
        return f"{where} may drop rows. If it keeps the first ones, give their number to --pad-nms"
    return f"{where} is not known to treat the boxes one by one, so padding could change {output}"


def _fixed_size(site: Site, rows: int, limits: Tensors) -> list[str]:
    """The picks in ONNX's order, by image, class and score, and then how many there are."""
    name = site.optional_input(2)
    if (limit := limits.get(name, site.constant(name))) is None:
        raise NotApplicableError
    boxes, scores = operand(site, 0).widened(), operand(site, 1).widened()
    images, classes, length = operand(site, 1).sizes
    rounds = selection.at_most(min(int(limit.item()), rows), length)
    require(limit.item() > 0)
    iou, threshold = optional(site, 3) or scores.alike(0), optional(site, 4)
    if threshold is not None:
        scores = scores.where(scores > threshold.widened(), OUT)
    if site.attribute("center_point_box", 0):
        boxes = selection.corners_of(boxes)
    for_each_class = boxes.unsqueeze(1).op("Expand", vector(site, [1, classes, 1, 1]))
    kept = selection.suppressed(
        Boxes.between(for_each_class.reshape(-1, length, 4)),
        scores.reshape(-1, length),
        length,
        rounds,
        lambda one, others: selection.overlap(one, others) > iou.widened(),
    )
    found, picks = (each.reshape(1, -1) for each in selection.best(kept, length, rounds))
    slots = images * classes * rounds
    earliest = (slots - count_to(site, slots)).cast(FLOAT).unsqueeze(0).where(found > OUT, OUT)
    order, places = selection.best(earliest, slots, rows)
    groups = places // rounds
    columns = concat([groups // classes, groups % classes, selection.pick(picks, places)], 0)
    valid = order > OUT
    return [columns.where(valid, 0).transpose(1, 0).name, valid.cast(INT32).reduce("Sum", 1).name]
