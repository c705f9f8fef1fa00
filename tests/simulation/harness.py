"""Runs the product's diagnosis in this process, with a simulated engine as the candidate."""

import functools
import tempfile
from pathlib import Path

import onnx

from bisect_trt.definitions.reference import with_definitions
from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.oracle import Engines
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.engines.reference.whole import WholeRunner
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.bind import Sample
from bisect_trt.session.accuracy import study_of
from bisect_trt.session.start import Session
from bisect_trt.trial.context import SearchOptions

_KERNELS = Kernels()


def simulate(
    model, feeds, engine, good=None, options=None, budget=None, afterwards=None, **problem
):
    budget = budget or Budget()
    with tempfile.TemporaryDirectory() as folder:

        def graph_of(proto):
            return Graph(onnx.ModelProto.FromString(proto.SerializeToString()), Path(folder))

        @with_definitions
        def reference(graph, bits):
            return Interpreter(graph, _KERNELS, bits)

        record = Record(budget)
        engines = Engines(engine, budget, on_build=record.built)
        options, runs = options or SearchOptions(), functools.partial(WholeRunner, kernels=_KERNELS)
        session = Session(engines, reference, Path(folder), options, whole_reference=runs)
        samples = problem.pop("samples", [Sample("sample", feeds, problem.pop("expected", {}))])
        problem = Problem(graph_of(model), samples, good=good and graph_of(good), **problem)
        study = functools.partial(study_of, problem, session)
        whole = diagnose(problem, session.context(problem.graph, record), record, study)
        if afterwards:
            afterwards(whole, session, record)
        return record.findings()


def whole_builds(findings):
    """The nodes of all builds, over those of the first."""
    return sum(build.nodes for build in findings.experiments) / findings.experiments[0].nodes
