"""How a bundle is built and judged: for its script, for trtexec and for Polygraphy."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bisect_trt.engines.worker.builder_settings import SETTINGS
from bisect_trt.engines.worker.provider_options import provider_options
from bisect_trt.graph.types import dimensions
from bisect_trt.inputs.trtexec import show_shapes
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.numerics.symptom import WrongTensor
from bisect_trt.session.commands import polygraphy_flags, trtexec_flags
from bisect_trt.thresholds import PATIENCE_WITH_A_RACE
from bisect_trt.trial import Observation, Trial

_BOUNDS = ("min", "opt", "max")


def script_settings(trial: Trial, observed: Observation, timeout: float) -> dict[str, Any]:
    experiment, engine = trial.experiment, trial.engine
    config, flat = experiment.config, experiment.config.flat()
    builder: dict[str, Any] = {"tf32": config.tf32}
    if config.precision and engine.lowers_by_flag(config):
        builder.update({config.precision: True, config.coarsest: True})
    if flat["optimization_level"] is not None:
        builder["builder_optimization_level"] = flat["optimization_level"]
    if flat["sparse_weights"]:
        builder["sparse_weights"] = True
    provider = re.search(r"\((\w+)\)", engine.version)
    patience = PATIENCE_WITH_A_RACE * engine.repeat_seconds
    return {
        "engine": engine.name,
        "builder": builder,
        "strongly_typed": config.strongly_typed and engine.precision_flags,
        "workspace_bytes": flat["workspace_bytes"],
        "plugins": list(config.plugins),
        "dynamic_plugins": config.dynamic_plugins,
        "by_name": {name: flat[name] for name in SETTINGS if flat[name] is not None},
        "timing_cache": "bad.timing" if experiment.keeps_cache else "",
        "capability": engine.capability,
        "provider": provider[1] if provider else "",
        "provider_options": _provider_options(trial, provider[1]) if provider else {},
        "profiles": _profiles(trial),
        "profile": experiment.profile,
        "shapes": {name: value.shape for name, value in experiment.feeds.items()},
        "build_only": experiment.build_only,
        "fails": observed.outcome.failed,
        "builds": trial.repeats.builds,
        "runs": trial.repeats.runs,
        "seconds": patience if trial.repeats.runs_differ else 0.0,
        "timeout_seconds": timeout,
        "atol": {name: _tolerance(wrong) for name, wrong in observed.symptom.wrong.items()},
    }


def commands(settings: Mapping[str, Any], trial: Trial) -> dict[str, str]:
    config, kind, inputs = trial.experiment.config, trial.engine.kind, trial.experiment.feeds
    if not kind.trtexec:
        return {}
    plugins = tuple(Path(plugin).name for plugin in settings["plugins"])
    config = replace(config, plugins=plugins, timing_cache=settings["timing_cache"])
    ranges = settings["profiles"][settings["profile"]]
    trtexec = [kind.trtexec, "--onnx=model.onnx", *trtexec_flags(config, trial.engine, trial.graph)]
    same_flags = polygraphy_flags(config, trial.engine, trial.graph)
    polygraphy = ["run", "model.onnx", "--trt", *(same_flags or ())]
    if ranges:
        for position, bound in enumerate(_BOUNDS):
            shapes = {name: bounds[position] for name, bounds in ranges.items()}
            trtexec.append(f"--{bound}Shapes={show_shapes(shapes)}")
            polygraphy.append(f"--trt-{bound}-shapes")
            polygraphy += [f"{n}:{list(s)}".replace(" ", "") for n, s in shapes.items()]
        trtexec.append(
            f"--shapes={show_shapes({name: settings['shapes'][name] for name in ranges})}"
        )
    if inputs:
        files = ",".join(f"{name}:input_{position}.bin" for position, name in enumerate(inputs))
        trtexec.append(f"--loadInputs={files}")
    trtexec.append("--exportOutput=actual.json")
    polygraphy += ["--load-inputs", "inputs.json"]
    if settings["atol"]:
        atol = f"{max(settings['atol'].values()):.3g}"
        polygraphy += ["--load-outputs", "expected.json", "--rtol", "0", "--atol", atol]
    lines = {"trtexec": shlex.join(trtexec)}
    if same_flags is not None:
        lines["Polygraphy"] = f"{kind.polygraphy} {shlex.join(polygraphy)}"
    return lines


def plugin_names(paths: Sequence[str]) -> list[str]:
    """The names that plugin libraries get in an anonymous bundle."""
    suffixes = (".dll" if path.lower().endswith(".dll") else ".so" for path in paths)
    return [f"plugin_{number}{suffix}" for number, suffix in enumerate(suffixes)]


def _provider_options(trial: Trial, provider: str) -> dict[str, str]:
    """As the worker gives them, but for plugins, which the script takes from its own setting."""
    experiment = trial.experiment
    config = replace(experiment.config, plugins=())
    spans = (experiment.profiles or ({},))[0]
    ranges = {
        name: spans[name].shapes if name in spans else (value.shape,) * 3
        for name, value in experiment.feeds.items()
        if any(isinstance(size, str) for size in dimensions(trial.graph.inputs[name].type) or ())
    }
    flag = config.precision if trial.engine.lowers_by_flag(config) else ""
    return provider_options(provider, config.flat(), flag, ranges)


def _profiles(trial: Trial) -> list[dict[str, Any]]:
    experiment = trial.experiment
    profiles = []
    for spans in experiment.profiles or ({},):
        ranges = {}
        for name, value in experiment.feeds.items():
            dims = dimensions(trial.graph.inputs[name].type) or ()
            if name in spans:
                ranges[name] = spans[name].values or spans[name].shapes
            elif any(isinstance(size, str) for size in dims):
                ranges[name] = (value.shape,) * 3
        profiles.append(ranges)
    return profiles


def _tolerance(wrong: WrongTensor) -> float:
    """Well above rounding and well below the fault, so that the script passes once it is fixed."""
    if not is_float(wrong.expected.dtype):
        return 0.0
    expected = convert(wrong.expected, np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.abs(
            expected - wrong.actual if wrong.comparison.state is State.VALUES else expected
        )
    return float(gaps.max(initial=0, where=np.isfinite(gaps))) / 4
