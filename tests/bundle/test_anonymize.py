"""An anonymous reproducer holds only what its failure or its shapes need, and lists that."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bisect_trt.bundle.anonymize import anonymize
from bisect_trt.bundle.bare import bare
from bisect_trt.bundle.reproducer import Reproducer
from bisect_trt.errors import InputError
from tests.support import FIXTURES, ON_ORT, parse
from tests.sweep.support import execute

TEXT, NUMBER = "hunter2", 1234567
PROMPT = np.int64([[101, 2026, 7020, 102]])
# Fields that give a kind, a size or a version, and so hold no value or text of the user's.
STRUCTURE = {"type", "data_type", "elem_type", "key_type", "data_location", "dims", "dim_value"}
STRUCTURE |= {"ir_version", "version"}


class Gate:
    def __init__(self, fails=lambda reproducer: True):
        self.fails = fails

    def __call__(self, reproducer):
        return "the failure" if self.fails(reproducer) else None

    def runs(self, reproducer):
        return True


def plant(message, planted, above=()):
    """Fills every field that ONNX's schema has, at every place where it can occur."""
    for field in message.DESCRIPTOR.fields:
        place = getattr(message, field.name)
        if field.message_type:
            if above.count(field) < 1 and len(above) < 7 and field.name != "segment":
                inner = place.add() if hasattr(place, "add") else place
                plant(inner, planted, (*above, field))
        elif field.name not in STRUCTURE:
            value = {field.TYPE_STRING: TEXT, field.TYPE_BYTES: b"hunter2!"}.get(field.type, NUMBER)
            if hasattr(place, "append"):
                place.append(value)
            else:
                setattr(message, field.name, value)
        planted.add(field.full_name)
    if isinstance(message, onnx.TensorProto):
        message.data_type = onnx.TensorProto.INT64


def traces(reproducer):
    saved = reproducer.model.SerializeToString() + repr(reproducer).encode()
    saved += b"".join(value.tobytes() for value in reproducer.feeds.values())
    forms = [TEXT.encode(), str(NUMBER).encode(), np.float32(NUMBER).tobytes()]
    return [form for form in (*forms, np.int64(NUMBER).tobytes()) if form in saved]


def test_a_marker_in_every_field_that_onnx_has_is_left_behind():
    model, planted = onnx.ModelProto(ir_version=10), set()
    plant(model, planted)
    every = {
        field.full_name
        for kind in onnx.ModelProto.DESCRIPTOR.file.message_types_by_name.values()
        for field in kind.fields
    }
    assert every - planted == set()
    (node,) = model.graph.node
    for kind in onnx.AttributeProto.AttributeType.values():  # Each type keeps another field.
        node.attribute.add().CopyFrom(node.attribute[0])
        node.attribute[-1].type, node.attribute[-1].name = kind, f"{TEXT}_{kind}"
    model.MergeFromString(b"\xfa\x7f\x07" + TEXT.encode())  # A field of a later release.
    source = Reproducer(model, {TEXT: np.int64([NUMBER])}, (), ((TEXT, TEXT),))

    anonymous, remains = anonymize(source, Gate())
    assert len(traces(source)) == 4 and traces(anonymous) == [] and len(remains) == 1

    def has_every_attribute(reproducer):
        return len(reproducer.model.graph.node[0].attribute) == len(node.attribute)

    anonymous, _ = anonymize(source, Gate(has_every_attribute))
    for attribute in anonymous.model.graph.node[0].attribute:
        attribute.name = "needed"
    assert traces(anonymous) == []


def classifier():
    model = parse("""g (int64[1,4] ids) => (float[] y)
        <int64[2] flat = {2, 6}, int64 pad = {7020}> {
        padded = Equal(ids, pad)  kept = Where(padded, pad, ids)  rows = Gather(table, kept)
        gain = Constant<value_floats = [1234.5, 1235.5, 1236.5]>()  scaled = Mul(rows, gain)
        leaky = LeakyRelu<alpha = 0.3125>(scaled)  wide = Reshape(leaky, flat)
        y = acme.Scorer<config = "hunter2.json", bins = [31337, 5]>(wide) }""")
    table = np.random.default_rng(5).normal(size=(8000, 3)).astype("f") * 50
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return Reproducer(model, {"ids": PROMPT}, (), (("trt_cache_path", "/home/hunter2"),))


def attributes(reproducer):
    found = (a for node in reproducer.model.graph.node for a in node.attribute)
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in found}


@pytest.mark.parametrize("fails", [True, False])
def test_only_what_the_shapes_need_stays_if_the_failure_needs_nothing(fails):
    anonymous, remains = anonymize(classifier(), Gate(lambda reproducer: fails))
    assert remains[1:] == ["Your own values in t9 (2, 6): the shapes and types need them."]
    assert anonymous.feeds["t0"].tolist() == [[1, 1, 1, 1]] and not anonymous.provider_options
    flat, pad, table = map(numpy_helper.to_array, anonymous.model.graph.initializer)
    assert (flat.tolist(), pad) == ([2, 6], 1) and abs(table).max() <= 1
    assert list(attributes(anonymous)) == ["value_floats"]
    assert max(attributes(anonymous)["value_floats"]) <= 1
    assert [entry.domain for entry in anonymous.model.opset_import] == ["", "custom"]
    assert anonymous.model.graph.node[-1].op_type == "Custom0"


@pytest.mark.parametrize(
    ("needs", "listed"),
    [
        (lambda r: 7020 in r.feeds["t0"], "Your own values in t0 (101, 2026, 7020, 102)"),
        (lambda r: r.feeds["t0"].max() > 9, "A stand-in of the same sign and order for t0"),
        (lambda r: attributes(r).get("alpha") == 0.3125, "values in alpha of LeakyRelu_5 (0.3125)"),
        (lambda r: "config" in attributes(r), "order for config of node_7"),
        (lambda r: r.model.graph.node[-1].op_type == "Scorer", "of node_7 (acme::Scorer)"),
        (lambda r: r.provider_options, "the provider option trt_cache_path (/home/hunter2)"),
    ],
)
def test_what_the_failure_needs_stays_alone_and_is_listed(needs, listed):
    anonymous, remains = anonymize(classifier(), Gate(needs))
    (line,) = [line for line in remains if "the failure needs" in line]
    assert needs(anonymous) and listed in line and len(remains) == 3
    assert TEXT.encode() not in anonymous.model.SerializeToString()


def test_names_that_were_equal_stay_so():
    model = parse('g (float[n,n,"m"] x) => (float[] y) { a = Neg(x)  y = Neg(a) }')
    model.graph.node[1].name = "a"
    graph = bare(model)[0].graph
    assert [node.name for node in graph.node] == ["Neg_0", "Neg_0"]
    assert [dim.dim_param for dim in graph.input[0].type.tensor_type.shape.dim] == [
        "d0",
        "d0",
        "d1",
    ]


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        ("--bundle .", "--json"),
        ("--bundle ../link", "--json"),
        ("--bundle b --json b/f.json", "--json"),
        ("--bundle . --json ../f.json --html page.html", "--html"),
        ("--bundle . --json ../f.json --journal j", "--journal"),
    ],
)
def test_nothing_else_is_written_into_an_anonymous_bundle(tmp_path, monkeypatch, flags, flag):
    (here := tmp_path / "here").mkdir()
    (tmp_path / "link").symlink_to(here)
    monkeypatch.chdir(here)
    with pytest.raises(InputError, match=f"What {flag} writes is not anonymous"):
        execute("run", FIXTURES / "sign_flip/model.onnx", *ON_ORT, "--anonymize", *flags.split())
    assert list(Path().iterdir()) == []
