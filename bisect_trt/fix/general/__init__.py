"""Remedies that hold for many operators. Each gives a model that computes the same.

`apply(graph, editor, names)` changes the editor's copy of the graph at or beside those nodes, and
returns the nodes that it changed. What it leaves may be refused in turn, and get another remedy.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from bisect_trt import definitions
from bisect_trt.fix.general import (
    branches,
    fold,
    function_body,
    lists,
    loops,
    masks,
    opset,
    quantised,
    retype,
    unused,
)
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph

IN_FLOATS = (
    "Those operators no longer run in integers. They gain no accuracy, lose the speed of INT8, and "
    "any weights that were folded take the space of floats."
)
_CHECKED_ONLY = "That was checked on these inputs only"


@dataclass(frozen=True)
class General:
    """One general remedy, and how the report puts it."""

    title: str  # With {} for the nodes.
    apply: Callable[[Graph, Editor, Collection[str]], Collection[str]]
    cost: str = ""  # What the user gives up.


# Those that change least come first. An operator's own rewrites come between the two tables.
BEFORE_REWRITES = {
    "definition": General("replace the plugin {} with its definition", definitions.put_in_place),
    "unused": General("drop the unused results of {}", unused.drop),
    "taken branch": General("replace {} with the branch that is always taken", branches.taken),
    "fold": General("fold the constants at {}", fold.at_nodes),
    "wider": General("compute {} in a wider integer type", retype.in_wider_integers),
}
AFTER_REWRITES = {
    "mask": General(
        "replace {} with a mask",
        masks.on_every_row,
        "Every row is computed, and those that the mask leaves out are thrown away.",
    ),
    "collect": General("collect the list of {} as the Loop's own output", loops.collect),
    "list": General("replace the list of {} with its tensors", lists.resolve),
    "unroll": General("unroll {}", loops.unroll, "The engine holds the body once for each trip."),
    "both branches": General(
        "flatten {} into both branches and a Where",
        branches.both,
        "Both branches are computed at every run.",
    ),
    "function body": General("expand {} into ONNX's own definition", function_body.expand),
    "float weights": General(
        "fold the quantised weights of {} into floats",
        quantised.fold_weights,
        IN_FLOATS,
    ),
    "float arithmetic": General(
        "take {} out of quantisation, with the same rounding in floats",
        quantised.as_arithmetic,
        IN_FLOATS,
    ),
    "narrower": General(
        "compute {} in 32 bits",
        retype.in_32_bits,
        f"The values there must fit in 32 bits. {_CHECKED_ONLY}.",
    ),
    "floats": General(
        "compute {} in floats",
        retype.in_floats,
        f"The integers there must stay under 16,777,216. {_CHECKED_ONLY}.",
    ),
    "opset": General("convert the model to another opset, for {}", opset.convert),
}
GENERAL = {**BEFORE_REWRITES, **AFTER_REWRITES}
