import dataclasses
import json

import jsonschema
import pytest

from bisect_trt import findings
from bisect_trt.errors import InputError
from tests.support import ROOT

SCHEMA = json.loads((ROOT / "bisect_trt" / "findings.schema.json").read_text())
STORED = sorted((ROOT / "tests" / "stored").glob("*.json"))


def test_the_schema_lists_every_field():
    for name, described in {"Findings": SCHEMA, **SCHEMA["$defs"]}.items():
        fields = {field.name for field in dataclasses.fields(getattr(findings, name))}
        assert set(described["properties"]) == fields


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_findings_stored_by_a_release_open_whole(path):
    stored = json.loads(path.read_text())
    jsonschema.validate(stored, SCHEMA)

    def holds(old, new):
        if isinstance(old, dict):
            return all(holds(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return all(holds(*pair) for pair in zip(old, new, strict=True))
        return old == new

    assert holds(stored, json.loads(findings.to_json(findings.load(path))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a findings file"),
        ("[]", "not a findings file"),
        ('{"verdict": "agree"}', "no 'format_version'"),
        ('{"format_version": 1, "verdict": "fine"}', "verdict has the wrong type"),
        ('{"format_version": 99}', "Upgrade"),
    ],
)
def test_a_file_that_is_not_findings_is_refused(tmp_path, text, message):
    (tmp_path / "f.json").write_text(text)
    with pytest.raises(InputError, match=message):
        findings.load(tmp_path / "f.json")
