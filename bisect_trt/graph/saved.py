"""The user's own file, and the changes that lead from it to our working copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import onnx
import onnx.inliner
import onnx.version_converter

from bisect_trt.core.findings import FileChange
from bisect_trt.graph import weights
from bisect_trt.graph.annotations import drop_annotations
from bisect_trt.graph.index import Graph, SavedFile, name_uniquely
from bisect_trt.graph.types import opset_of

# Below 4, weights must be listed as inputs. Above 10, some ONNX Runtime releases refuse the file.
_IR_VERSIONS = (4, 10)
_OLDEST_RUNNABLE_OPSET = 7
CONVERTED_OPSET = 9


def with_changes(saved: SavedFile, changes: Sequence[FileChange], graph: Graph) -> onnx.ModelProto:
    """Unnamed nodes get the working copy's names, so that errors read alike."""
    model = onnx.ModelProto.FromString(saved.path.read_bytes())
    names: dict[str, set[str]] = {change.kind: set(change.names) for change in changes}
    for tensor in filter(weights.is_external, weights.model_tensors(model)):
        weights.relocate(tensor, saved.path.parent, saved.data_folder)
        if tensor.name in names.get("external weights", ()):
            weights.embed(tensor, saved.data_folder)
    model = modernised(model, names)
    name_uniquely(list(model.graph.node), keep_repeats="node names" not in names)
    dropped = (*names.get("stale annotations", ()), *names.get("annotations", ()))
    drop_annotations(model.graph, dropped, graph)
    return model


def changes_needed(
    model: onnx.ModelProto, embedded: Sequence[str], plugins: Collection[str] = ()
) -> tuple[FileChange, ...]:
    """`embedded` names the external weights that the working copy holds inline.

    A function that stands for one of the `plugins` stays, since the engine may not compute it.
    """
    counts = Counter(node.name for node in model.graph.node if node.name)
    version, opset = model.ir_version, opset_of(model)
    changes = (
        FileChange("IR version", (str(version),) if version != _usable(version) else ()),
        FileChange("opset", (str(opset),) if 0 < opset < _OLDEST_RUNNABLE_OPSET else ()),
        FileChange("functions", tuple(f.name for f in model.functions if f.name not in plugins)),
        FileChange("node names", tuple(name for name, count in counts.items() if count > 1)),
        FileChange("external weights", tuple(dict.fromkeys(embedded))),
    )
    return tuple(change for change in changes if change.names)


def modernised(model: onnx.ModelProto, kinds: Mapping[str, Collection[str]]) -> onnx.ModelProto:
    """Makes those of the changes that concern the IR version, functions and the opset."""
    listed_by_rule = model.ir_version < _IR_VERSIONS[0]
    if "opset" in kinds:
        model = onnx.version_converter.convert_version(model, CONVERTED_OPSET)
    if "IR version" in kinds:
        model.ir_version = _usable(model.ir_version)
        if listed_by_rule:  # From version 4 on, a listed weight is no constant.
            constants = {tensor.name for tensor in model.graph.initializer}
            inputs = [value for value in model.graph.input if value.name not in constants]
            model.graph.ClearField("input")
            model.graph.input.extend(inputs)
    if "functions" not in kinds:
        return model
    chosen = [(f.domain, f.name) for f in model.functions if f.name in kinds["functions"]]
    if len(chosen) == len(model.functions):
        return onnx.inliner.inline_local_functions(model)
    return onnx.inliner.inline_selected_functions(model, chosen)


def _usable(ir_version: int) -> int:
    return min(max(ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1])
