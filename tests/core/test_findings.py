import json

import jsonschema
import pytest

from bisect_trt.core import findings
from bisect_trt.errors import InputError
from tests import schema
from tests.support import ROOT

SCHEMA = json.loads(schema.PATH.read_text())
STORED = sorted((ROOT / "tests" / "stored").glob("*.json"))


def test_the_saved_schema_is_that_of_the_types():
    assert schema.schema() == SCHEMA, "Run `python -m tests.schema`."


def test_what_an_earlier_release_did_not_save_is_filled_in_when_it_is_loaded(tmp_path):
    old = {
        "format_version": 1,
        "verdict": "diverge",
        "findings": [{"kind": "fusion", "proven": False, "nodes": []}],
        "covers": ["a (1).npy at max (x:4x8, y:2); x repeated"],
        "checklist": [f"Feed 'x{n}'." for n in range(9)],
        "flags": ["--via=ssh -i key host", "--fp16"],
    }
    (tmp_path / "f.json").write_text(json.dumps(old))
    loaded = findings.load(tmp_path / "f.json")
    assert loaded.covered == (findings.Covered("a (1).npy at max", "x:4x8, y:2", ("x repeated",)),)
    assert loaded.checklist_in_brief.endswith("'x3'. The rest is under `checklist` in the JSON.")
    assert loaded.flags == ("--via=(not saved)", "--fp16")
    assert [item.holds for item in loaded.findings[0].evidence] == [False]
    assert findings.migrated(loaded) == loaded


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
