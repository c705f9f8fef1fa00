"""Makes the JSON Schema of the findings from their types. `python -m tests.schema` saves it."""

import dataclasses
import json
import types
import typing
from pathlib import Path

from bisect_trt.core import findings

PATH = Path(findings.__file__).parents[1] / "findings.schema.json"
_PLAIN_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# These have a default in Python, but every release has written them and readers may rely on them.
_ALWAYS_WRITTEN = {
    findings.Findings: {"format_version", "findings", "warnings", "cost"},
    findings.Finding: {"first_bad_tensor", "hidden_by", "triggered_by"},
    findings.Cost: {"builds", "seconds"},
}


def schema():
    definitions = {}
    root = _object(findings.Findings, definitions)
    root["properties"]["format_version"] = {"const": findings.FORMAT_VERSION}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$comment": "Generated from findings.py by `python -m tests.schema`.",
        "title": "bisect-trt findings",
        **root,
        "$defs": dict(sorted(definitions.items())),
    }


def _object(record, definitions):
    always = _ALWAYS_WRITTEN.get(record, ())
    required = [
        field.name
        for field in dataclasses.fields(record)
        if field.name in always or field.default is field.default_factory is dataclasses.MISSING
    ]
    hints = typing.get_type_hints(record)
    properties = {name: _describe(hint, definitions) for name, hint in hints.items()}
    return {"type": "object", "required": required, "properties": properties}


def _describe(hint, definitions):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        definitions[hint.__name__] = _object(hint, definitions)
        return {"$ref": f"#/$defs/{hint.__name__}"}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "items": _describe(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _describe(arguments[1], definitions)}
    if origin not in (types.UnionType, typing.Union):
        return {"type": _PLAIN_TYPES[hint]}
    if all(option in _PLAIN_TYPES for option in arguments):
        return {"type": [_PLAIN_TYPES[option] for option in arguments]}
    return {"anyOf": [_describe(option, definitions) for option in arguments]}


def _as_json(value, indent=""):
    """With each property on one line, so that a new field is one line of a diff."""
    inner, lines = indent + "  ", []
    for key, item in value.items():
        spread = key in ("properties", "$defs") or (isinstance(item, dict) and "properties" in item)
        written = _as_json(item, inner) if spread else json.dumps(item)
        lines.append(f"{inner}{json.dumps(key)}: {written}")
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    PATH.write_text(_as_json(schema()) + "\n")
