"""Reads the definitions of a model's plugins, and says which the reference will use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx

from bisect_trt.definitions import defined_nodes, in_standard_onnx
from bisect_trt.definitions.functions import function_for, read_functions
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.errors import InputError
from bisect_trt.graph.extract import DEFINITIONS
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.load import check_nodes

_ONLY_A_DEFINITION = "If the two differ, the mistake can be in either."


def read_definitions(paths: Sequence[str]) -> list[onnx.FunctionProto]:
    found: dict[str, onnx.FunctionProto] = {}
    for path in paths:
        for function in read_functions(Path(path)):
            if found.setdefault(function.name, function) != function:
                raise InputError(f"{function.name} is defined twice.", "Give one definition of it.")
    return list(found.values())


def check_definitions(graph: Graph) -> None:
    """A mistake in one is told now, and not taken for a fault later."""
    try:
        if (standard := in_standard_onnx(graph)) is not graph:
            check_nodes(standard)
    except InputError as error:
        if "definition" in error.problem:
            raise
        raise InputError(
            f"With its plugins' definitions in place, the model is not valid. {error.problem}",
            "Check the definition, and the types of the plugin's inputs.",
        ) from error


def definitions_in_use(graph: Graph, paths: Sequence[str]) -> list[str]:
    """A note for each operator. A file that defines nothing in the model is a mistake."""
    nodes = defined_nodes(graph)
    for path in paths:
        names = [function.name for function in read_functions(Path(path))]
        if not any(node.op_type in names for node in nodes):
            raise InputError(
                f"{path} defines {listing(names)}, and the model has no such plugin.",
                "Name the function as the node's operator is named.",
            )
    left = {node.op_type for node in all_nodes(in_standard_onnx(graph).nodes)} if nodes else set()
    notes = {}
    for node in (node for node in nodes if node.op_type not in left):
        if (function := function_for(node, graph.model)) is None:
            source = "our definition of it"
        elif function.domain == DEFINITIONS:
            source = "the definition that you gave"
        else:
            source = "the model's function of that name"
        notes[node.op_type] = f"The reference computes {node.op_type} by {source}."
    return [f"{note} {_ONLY_A_DEFINITION}" for note in notes.values()]
