"""`doctor --self-test`: tries on the engine at hand each kind of behaviour that a run relies on.

Each check builds a tiny model in the real worker and compares it with NumPy. The last is a whole
diagnosis. No fault is simulated, so a failed check is the engine's or our adapter's.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

from bisect_trt.api.run import run
from bisect_trt.core.experiment import EngineInfo, Experiment, Outcome, Span, Status
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.candidate import WorkerEngine
from bisect_trt.engines.discovery import packages_of, tensorrt_flavours
from bisect_trt.engines.engine import Build
from bisect_trt.engines.feeds import in_engine_types
from bisect_trt.engines.host import Host
from bisect_trt.engines.via.host import reach
from bisect_trt.errors import BisectError, InconclusiveError, first_line
from bisect_trt.session.doctor import Checkup
from bisect_trt.system.scratch import scratch_folder

_BUILD_SECONDS = 120.0
# Of a tensor's largest value. FP16 and TF32 stay under a tenth of this, and a mix-up is far over.
_TOLERANCE = 0.02
_X, _W = np.random.default_rng(0).uniform(-1, 1, (2, 16, 16)).astype(np.float32)
_FEEDS = {"x": _X, "w": _W}
_CHAIN = """(float[16,16] x, float[16,16] w) => (float[16,16] y{marks}) {{
    product = MatMul(x, w)  soft = Softmax(product)  y = MatMul(soft, w) }}"""
_PLAIN = _CHAIN.format(marks="")
_SOFT = np.exp(_X @ _W) / np.exp(_X @ _W).sum(1, keepdims=True)
_VALUES = {"product": _X @ _W, "soft": _SOFT, "y": _SOFT @ _W}
_RESULT = {"y": _VALUES["y"]}
# The squares reach 250,000, and FP16 ends at 65,504.
_LARGE = {"x": _X * 500}
_SQUARES = """(float[16,16] x) => (float[16,1] y) {
    square = Mul(x, x)  mean = ReduceMean<axes=[1]>(square)  y = Sqrt(mean) }"""


class _Lacking(Exception):
    """The engine does without something that only saves builds."""


@dataclass(frozen=True)
class _Probe:
    """Puts tiny models to one engine. Anything unexpected raises InconclusiveError."""

    engine: WorkerEngine
    scratch: Path

    def build(self, text: str, experiment: Experiment, **settings: Any) -> Outcome:
        return self.engine.build(Build(_model(text), self.scratch, experiment, **settings))

    def run(
        self, text: str, experiment: Experiment, expected: Mapping[str, np.ndarray], **settings: Any
    ) -> Outcome:
        built = _passed(self.build(text, experiment, **settings))
        feeds = in_engine_types(experiment.feeds, built.types)
        ran = _passed(self.engine.run(feeds, experiment))
        for name, value in expected.items():
            if name not in ran.tensors or not _is_close(ran.tensors[name], value):
                raise InconclusiveError(f"The tensor {name} is wrong.")
        return dataclasses.replace(ran, layers=built.layers, types=built.types)


def self_test(python: str | None, via: str = "") -> Iterator[Checkup]:
    """On each TensorRT that the interpreter has, or else on ONNX Runtime."""
    with reach(via, [python] if python else []) as host:
        python = python or host.python
        for name in tensorrt_flavours(packages_of(python, host)) or ["onnxruntime"]:
            yield from _test_engine(name, python, host, via)


def check_behaviour(
    engine: WorkerEngine, scratch: Path, *, plans_come_back: bool = True
) -> Iterator[Checkup]:
    info, probe = engine.info, _Probe(engine, scratch)
    checks: dict[str, tuple[bool, Callable[[_Probe], str]]] = {
        "Marks": (True, _marks),
        "Rebuilding": (True, _rebuilding),
        "Profiles": (True, _profiles),
        "Shape tensors": (True, _shape_tensors),
        "INT64": (True, _int64),
        "FP16": (True, _half),
        "Layer precisions": (info.precision_flags, _layer_precisions),
        "Q/DQ": (True, _quantised),
        "Engine files": (info.saves_plans and plans_come_back, _engine_files),
        "Engine inspector": (info.saves_plans, _inspector),
        "Unfused tensors": (info.shows_unfused, _unfused),
        "Parser errors": (info.saves_plans, _parser_errors),
    }
    for subject, (applies, check) in checks.items():
        if applies and (not info.cannot_run or check is _parser_errors):
            yield _attempt(subject, check, probe)


def _test_engine(name: str, python: str, host: Host, via: str) -> Iterator[Checkup]:
    with scratch_folder() as scratch:
        budget = Budget(build_timeout=_BUILD_SECONDS)
        engine = WorkerEngine(name, python, scratch, scratch / "engine.log", budget, host)
        try:
            info = engine.info
            where = f"can only build, as {info.cannot_run}" if info.cannot_run else info.gpu
            yield Checkup(name, not info.cannot_run, ", ".join(filter(None, (info.version, where))))
            yield from check_behaviour(engine, scratch, plans_come_back=not via)
        except BisectError as error:
            yield Checkup(name, passed=False, detail=str(error))
            return
        finally:
            engine.close()
    if not info.cannot_run:
        yield _attempt("Diagnosis", _diagnosis, info, python, via)


def _attempt(subject: str, check: Callable[..., str], *arguments: Any) -> Checkup:
    try:
        return Checkup(subject, passed=True, detail=check(*arguments))
    except _Lacking as lack:
        return Checkup(
            subject, passed=False, detail=f"{lack}, so a search takes more builds", optional=True
        )
    except BisectError as error:
        return Checkup(subject, passed=False, detail=error.problem)


def _marks(probe: _Probe) -> str:
    text = _CHAIN.format(marks=", float[16,16] product, float[16,16] soft")
    probe.run(text, _fed(_FEEDS), _VALUES)
    return "inner tensors come back right when they are made outputs"


def _rebuilding(probe: _Probe) -> str:
    first, second = (probe.run(_PLAIN, _fed(_FEEDS), _RESULT).tensors["y"] for _ in range(2))
    if not np.array_equal(first, second):
        raise InconclusiveError("Two builds of one model give different bits.")
    return "two builds of one model give the same bits"


def _profiles(probe: _Probe) -> str:
    text = "(float[n,16] x) => (float[n,16] y) { y = Tanh(x) }"
    profiles = tuple({"x": Span(((a, 16), (b, 16), (b, 16)))} for a, b in ((1, 4), (8, 16)))
    for profile, x in enumerate((_X[:3], _X[:12])):
        probe.run(text, _fed({"x": x}, profiles=profiles, profile=profile), {"y": np.tanh(x)})
    return "each of two optimisation profiles runs at a size of its own"


def _shape_tensors(probe: _Probe) -> str:
    text = "(float[16,16] x, int64[2] size) => (float[a,b] y) { y = Reshape(x, size) }"
    probe.run(text, _fed({"x": _X, "size": np.array([4, 64], np.int64)}), {"y": _X.reshape(4, 64)})
    return "an input's values decide an output's shape"


def _int64(probe: _Probe) -> str:
    text = """(float[16,16] x, int64[16] rows) => (float[16,16] y, int64[16] twice) {
        y = Gather(x, rows)  twice = Add(rows, rows) }"""
    rows = np.arange(15, -1, -1, dtype=np.int64)
    ran = probe.run(text, _fed({"x": _X, "rows": rows}), {"y": _X[rows], "twice": 2 * rows})
    return f"is fed and read as {ran.types.get('rows', 'int64')}"


def _half(probe: _Probe) -> str:
    if probe.engine.info.precision_flags:
        probe.run(_PLAIN, _fed(_FEEDS), _RESULT, precision_flag="fp16")
        return "a build with the FP16 flag is right"
    feeds = {name: value.astype(np.float16) for name, value in _FEEDS.items()}
    probe.run(_PLAIN.replace("float", "float16"), _fed(feeds), _RESULT)
    return "a model in FP16 is right"


def _layer_precisions(probe: _Probe) -> str:
    expected = {"y": np.sqrt(np.mean(_LARGE["x"] ** 2, 1, keepdims=True))}
    held = ("square", "mean", "y")
    probe.run(_SQUARES, _fed(_LARGE), expected, precision_flag="fp16", float32_nodes=held)
    return "layers held in FP32 do not overflow in an FP16 build"


def _quantised(probe: _Probe) -> str:
    text = """(float[16,16] x) => (float[16,16] y) <float scale = {0.125}, int8 zero = {0}> {
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        y = MatMul(d, d) }"""
    steps = np.round(_X * 8) / 8
    probe.run(text, _fed({"x": steps + np.float32(0.04)}), {"y": steps @ steps})
    return "an INT8 matrix product is right"


def _engine_files(probe: _Probe) -> str:
    plan = probe.scratch / "saved.plan"
    built = probe.run(_PLAIN, _fed(_FEEDS), _RESULT, save_plan=plan)
    loaded = probe.run(_PLAIN, _fed(_FEEDS), _RESULT, load_plan=plan)
    if not np.array_equal(built.tensors["y"], loaded.tensors["y"]):
        raise InconclusiveError("A saved engine gives other bits once it is loaded.")
    return "a saved engine gives the same bits once it is loaded"


def _inspector(probe: _Probe) -> str:
    layers = probe.run(_PLAIN, _fed(_FEEDS), _RESULT).layers
    if not {node for layer in layers for node in layer.nodes} & _VALUES.keys():
        raise _Lacking("no layer names its ONNX nodes")
    return "layers name their ONNX nodes"


def _unfused(probe: _Probe) -> str:
    shown = probe.run(_PLAIN, _fed(_FEEDS, unfused=True), _RESULT).unfused.values()
    if not any(_is_close(s.ravel(), v.ravel()) for s in shown for v in _VALUES.values()):
        raise _Lacking("none arrived with a tensor's values")
    return "they arrive, with the right values"


def _parser_errors(probe: _Probe) -> str:
    text = "(float[16,16] x) => (float[16,16] y) { odd = nobody.Has(x)  y = Relu(odd) }"
    outcome = probe.build(text, _fed({"x": _X}, build_only=True))
    if outcome.status is not Status.PARSE_ERROR:
        _passed(outcome)
        raise InconclusiveError("An unknown operator was built.")
    if "odd" not in outcome.named_nodes:
        raise _Lacking("an unknown operator is refused without its node's name")
    return "an unknown operator is refused, with its node's name"


def _diagnosis(engine: EngineInfo, python: str, via: str) -> str:
    """An engine is free to keep these layers in FP32, and then there is nothing to find."""
    options: dict[str, Any] = {"python": [python], "via": via, "workers": 1, "no_journal": True}
    found = run(_model(_SQUARES), _LARGE, candidate=engine.name, fp16=True, **options)
    if found.verdict == "agree":
        return "the engine avoids an overflow of FP16, and the run says that it agrees"
    named = {node.name for finding in found.findings if finding.proven for node in finding.nodes}
    if not named & {"square", "mean"}:
        raise InconclusiveError(f"An overflow of FP16 was not traced to its node. {found.summary}")
    return "an overflow of FP16 is traced to its node, and proven"


def _model(text: str) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> test {text}')
    for node in model.graph.node:
        node.name = node.output[0]
        if node.domain:
            model.opset_import.add(domain=node.domain, version=1)
    return model


def _fed(feeds: Mapping[str, np.ndarray], **settings: Any) -> Experiment:
    return Experiment(frozenset(), (), feeds, **settings)


def _passed(outcome: Outcome) -> Outcome:
    if outcome.failed:
        raise InconclusiveError(f"{outcome.status.value}: {first_line(outcome.message)}.")
    return outcome


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    allowed = _TOLERANCE * np.abs(expected).max()
    return actual.shape == expected.shape and bool(np.all(np.abs(actual - expected) <= allowed))
