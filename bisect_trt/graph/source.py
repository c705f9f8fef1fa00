"""Where a node came from, as far as its exporter left word."""

from __future__ import annotations

import re

import onnx

_FRAME = re.compile(r'File "([^"]+)", line (\d+)|^(\S+\.py)\((\d+)\)', re.MULTILINE)
_TORCH_OWN = re.compile(r"[/\\]torch[/\\]")


def scope_of(node: onnx.NodeProto) -> str:
    """The module's path, such as `encoder.layers.3.attention`, and its class if that is known."""
    classes = _stack(node, "class_hierarchy")
    if classes and _stack(node, "name_scopes"):
        return f"{module_of(node)} ({classes[-1].rpartition('.')[2]})".strip()
    return module_of(node)


def module_of(node: onnx.NodeProto) -> str:
    """The path alone. It is empty for the model's own code."""
    paths = _stack(node, "name_scopes")
    return paths[-1] if paths else _path_in_name(node.name)


def source_of(node: onnx.NodeProto) -> str:
    """The innermost line of the user's own code, as `file:line`."""
    trace = _metadata(node).get("pkg.torch.onnx.stack_trace")
    frames = [(a or c, b or d) for a, b, c, d in _FRAME.findall(trace or str(node.doc_string))]
    if trace:  # Python's order. TorchScript writes the innermost frame first.
        frames.reverse()
    own = [frame for frame in frames if not _TORCH_OWN.search(frame[0])] or frames
    return ":".join(own[0]) if own else ""


def _path_in_name(name: str) -> str:
    """TorchScript names a numbered child after its container too: `/body/body.0/body.0.1/Conv`."""
    modules: list[str] = []
    for module in filter(None, name.split("/")[:-1]):
        if modules and re.fullmatch(rf"{re.escape(modules[-1])}(\.\d+)+(_\d+)?", module):
            modules.pop()
        modules.append(module)
    return ".".join(modules)


def _stack(node: onnx.NodeProto, key: str) -> list[str]:
    """From the outermost module to the innermost. The exporter ends it with the operator."""
    return re.findall(r"'([^']*)'", _metadata(node).get(f"pkg.torch.onnx.{key}", ""))[:-1]


def _metadata(node: onnx.NodeProto) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in node.metadata_props}
