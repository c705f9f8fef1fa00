"""An input of our making convicts only where ONNX defines the result, and hides no fault."""

from pathlib import Path

import numpy as np
import pytest

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.generate import random_feeds
from bisect_trt.inputs.interface import covering_profile, interface_of
from tests.diagnose.scripted import Scripted, diagnosed, model_of, normal, profile, proven


def on_random(model, engine=None):
    slots = interface_of(Graph(model, Path())).inputs
    samples = [Sample("random", random_feeds(slots, {}), random=True)]
    return diagnosed(model, {}, engine, samples=samples)


def repeating_the_first(axis):
    return lambda y: np.broadcast_to(y.take([0], axis), y.shape)


@pytest.mark.parametrize(
    ("declared", "sample", "largest", "axis"),
    [
        ("float[5, b, 8] x", normal(5, 1, 8), (5, 4, 8), 1),
        ("float[5, 3, width, 8] x", normal(5, 3, 1, 8), (5, 3, 4, 8), 2),
        ("float[n, 8] x", np.full((1, 8), 0.5, np.float32), (4, 8), 0),
        ("float[n, 8] x", np.ones((1, 8), np.float32), (4, 8), 0),
        ("float[n, 8] x", np.zeros((1, 8), np.float32), (4, 8), 0),
    ],
)
def test_rows_differ_on_whichever_axis_grows(declared, sample, largest, axis):
    model = model_of(f"g ({declared}) => (y) {{ m = MatMul(x, w)  y = Tanh(m) }}", w=(8, 8))
    bounds = profile(x=(sample.shape, largest))
    found = diagnosed(
        model, {"x": sample}, Scripted({"m": repeating_the_first(axis)}), profiles=bounds
    )
    assert proven(found) == ["m"] and found.findings[0].shapes.failing["x"][axis] == 2
    healthy = diagnosed(model, {"x": sample}, profiles=bounds)
    assert (healthy.verdict, healthy.warnings) == ("agree", ())


@pytest.mark.parametrize(
    ("body", "sample"),
    [
        ("e = Gather(table, x)", np.array([49])),
        ("e = Gather(table, x)", np.array([0])),
        (
            "f = Cast<to = 1>(x)  u = Unsqueeze(f, one)  a = Mul(u, rates)  e = Sin(a)",
            np.array([700]),
        ),
    ],
)
def test_rows_of_one_id_or_timestep_differ(body, sample):
    model = model_of(
        f"g (int64[n] x) => (y) {{ {body}  y = MatMul(e, w) }}",
        table=(50, 8),
        w=(8, 8),
        one=np.array([1]),
        rates=normal(8) / 10,
    )
    engine = Scripted({"y": repeating_the_first(0)})
    assert proven(diagnosed(model, {"x": sample}, engine, profiles=profile(x=((1,), (4,))))) == [
        "y"
    ]


def test_rows_that_cannot_differ_are_not_called_distinct():
    model = model_of("g (bool[n] x) => (y) { y = Not(x) }")
    found = diagnosed(model, {"x": np.array([True])}, profiles=profile(x=((1,), (4,))))
    assert [each.label for each in found.covered] == ["sample", "sample at opt"]


def first_update_wins(data, indices, updates):
    data = data.copy()
    data[tuple(indices[::-1].T)] = updates[::-1]
    return [data]


SCATTER = model_of(
    "g (float[n, 4] x, int64[n, 2] cells) => (y) { y = ScatterND(canvas, cells, x) }",
    canvas=np.zeros((4, 5, 4), np.float32),
)


@pytest.mark.parametrize(("most", "dropped"), [(20, False), (21, True)])
def test_stretched_scatter_indices_do_not_repeat(most, dropped):
    feeds = {"x": normal(2, 4), "cells": np.array([[3, 1], [0, 2]])}
    bounds = profile(x=((1, 4), (most, 4)), cells=((1, 2), (most, 2)))
    found = diagnosed(
        SCATTER, feeds, Scripted(own={"ScatterND": first_update_wins}), profiles=bounds
    )
    assert found.verdict == "agree"
    assert any(f"x:{most}x4" in line for line in found.covers) != dropped
    assert any("writes to one place twice" in note for note in found.notes) == dropped


def test_repeated_indices_of_the_users_own_are_no_fault_of_the_engine():
    feeds = {"x": normal(2, 4), "cells": np.array([[3, 1], [-1, 1]])}
    (finding,) = diagnosed(SCATTER, feeds, Scripted(own={"ScatterND": first_update_wins})).findings
    assert (finding.kind, finding.proven) == ("model", False)
    assert "ONNX leaves that result open" in finding.summary


DROPS_NAN = {"Relu": lambda x: [np.fmax(x, 0)]}


@pytest.mark.parametrize("operator", ["Log", "Sqrt", "Acos", "Acosh"])
def test_random_values_suit_the_operator_that_reads_them(operator):
    text = f"g (float[4, 8] x) => (y) {{ f = {operator}(x)  m = MatMul(f, w)  y = Relu(m) }}"
    model = model_of(text, w=(8, 8))
    assert on_random(model, Scripted(own=DROPS_NAN)).verdict == "agree"
    assert proven(on_random(model, Scripted({"m": np.negative}, DROPS_NAN))) == ["m"]


def test_a_random_input_that_cannot_be_made_fair_convicts_nobody():
    text = "g (float[4, 8] x) => (y) { t = Sub(x, nine)  f = Log(t)  y = Relu(f) }"
    found = on_random(model_of(text, nine=np.float32(9)), Scripted(own=DROPS_NAN))
    assert (found.verdict, found.findings) == ("inconclusive", ())
    assert "y reads NaN" in found.summary and "--input" in found.next_step


def test_a_random_size_is_not_zero():
    model = model_of(
        """g (float[16, 8] x, float[1] share) => (y) {
            rows = Cast<to = 7>(share)  part = Slice(x, start, rows)  y = MatMul(part, w) }""",
        start=np.array([0]),
        w=(8, 8),
    )
    assert proven(on_random(model, Scripted({"y": np.negative}))) == ["y"]


@pytest.mark.parametrize("rare", [0, 4])
def test_an_overflow_on_one_sentence_is_not_blamed_on_its_length(rare):
    table = normal(10, 8)
    table[9] = 400
    model = model_of(
        "g (int64[1, n] x) => (y) { e = Gather(table, x)  y = Mul(e, e) }", table=table
    )
    long = np.array([[1, 2, 3, 4, 5, 6]])
    long[0, rare] = 9
    samples = [Sample("short", {"x": np.array([[1, 2]])}), Sample("long", {"x": long})]
    asked = {"profiles": covering_profile(samples), "covering": True, "config": BuildConfig("fp16")}
    (finding,) = diagnosed(model, {}, samples=samples, **asked).findings
    assert (finding.cause, finding.shapes) == ("overflow", None)
