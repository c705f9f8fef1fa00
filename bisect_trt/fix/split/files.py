"""Writes the parts of a split, and the program that chains them."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import inspect
import pprint
from pathlib import Path

from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.fix import random_draws
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.split import Split, SplitPart
from bisect_trt.fix.split.chain import grade_chain
from bisect_trt.fix.split.limits import fits, limits
from bisect_trt.fix.verifier.grade import Grade
from bisect_trt.fix.write import reopened, staged, staged_text
from bisect_trt.graph.index import Graph
from bisect_trt.session.start import Session

_CHAIN = '''"""Runs a model that `bisect-trt fix --split` cut into stages."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy
import onnxruntime

# In running order. `sizes` has an entry for each profile, in which each axis of each input has a
# name, and the least and the most that the engine is built for. `values` has the same for the
# inputs that hold a shape. ONNX Runtime runs a stage's `fallback`, if it has one, for its `file`.
STAGES = {stages}
MAIN_ENGINE = {main!r}
OUTPUTS = {outputs!r}


def chain(infer, providers=("CPUExecutionProvider",)):
    """Returns a function from the original model's inputs to its outputs, both by name.

    `infer` maps each engine's file name to a function that runs it, from arrays by name to arrays
    by name, as TrtRunner.infer does. A function alone stands for the main engine's.
    """
    engines = {{MAIN_ENGINE: infer}} if callable(infer) else dict(infer)
    names = [stage["file"] for stage in STAGES if stage["engine"]]
    if not set(engines) <= set(names):
        raise ValueError("The engines of this chain are " + ", ".join(names))
    sessions = {{}}

    def session(stage):
        name = stage.get("fallback", stage["file"])
        if name not in sessions:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # ONNX Runtime would reuse a buffer on the word that axes of one name are equal.
            options.enable_mem_reuse = name not in names
            path = str(Path(__file__).with_name(name))
            sessions[name] = onnxruntime.InferenceSession(path, options, list(providers))
        return sessions[name]

    for stage in STAGES:
        if stage["file"] not in engines:
            session(stage)
            if stage["engine"]:
                warnings.warn(stage["file"] + " was given no engine, so ONNX Runtime runs it.")

    def step(stage, feeds):
        name = stage["file"]
        if name in engines:
            if any(fits(limits, feeds) for limits in zip(stage["sizes"], stage["values"])):
                return {{key: numpy.array(value) for key, value in engines[name](feeds).items()}}
            if all(value.size for value in feeds.values()):
                warnings.warn("ONNX Runtime runs " + name + ", as an input is beyond its profile.")
        return dict(zip(stage["outputs"], session(stage).run(stage["outputs"], feeds)))

    def run(inputs):
        values = dict(inputs)
        for stage in STAGES:
            values.update(step(stage, {{name: values[name] for name in stage["inputs"]}}))
        return {{name: values[name] for name in OUTPUTS}}

    return run


{fits}'''


def script_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}_chain.py")


def paths_in_the_way(output: Path) -> list[Path]:
    """The program's, and those of any files that are named as a part may be."""
    kinds = ("before", "after", "between[0-9]*", "engine[0-9]*", "fallback[0-9]*")
    patterns = (f"{glob.escape(output.stem)}.{kind}.onnx" for kind in kinds)
    return [script_path(output), *(path for each in patterns for path in output.parent.glob(each))]


def paths_of(split: Split, output: Path) -> dict[SplitPart, Path]:
    """The engine with the most arithmetic gets `output`."""
    paths, engines = {}, 0
    for part in split.parts:
        if part.engine:
            engines += 1
            kind = f"engine{engines}"
        elif part is split.parts[-1]:
            kind = "after"
        else:
            kind = f"between{engines}" if engines else "before"
        paths[part] = output.with_name(f"{output.stem}.{kind}.onnx")
    return {**paths, split.engines[0]: output}


def fallback_paths(split: Split, output: Path) -> dict[SplitPart, Path]:
    """Numbered as the engines are."""
    engines = [(part, part.engine) for part in split.parts if part.engine]
    return {
        part: output.with_name(f"{output.stem}.fallback{number}.onnx")
        for number, (part, engine) in enumerate(engines, 1)
        if engine.fallback
    }


def write_split(split: Split, output: Path, model: WholeModel, session: Session) -> Grade:
    """Gives the grade of the very files."""
    paths, random_nodes = paths_of(split, output), split.whole.problem.random_nodes
    surveys = [check.trial.expected.facts for check in split.whole.verifier.inputs]
    files: list[Graph | Draft] = []
    stages, spares = [], fallback_paths(split, output)
    with contextlib.ExitStack() as stack:
        for part, path in paths.items():
            graph = part.engine.result.draft.graph if part.engine else part.graph
            graph = random_draws.restored(graph, random_nodes)
            file = stack.enter_context(staged(graph, surveys, path))
            saved = reopened(file, graph, session.scratch)
            if part.engine:
                draft = dataclasses.replace(part.engine.result.draft, graph=saved)
                files.append(random_draws.built_and_recorded(draft, session))
            else:
                files.append(random_draws.recorded(saved))
            stages.append(_entry(part, graph, path))
            if part.engine and part.engine.fallback:
                spare = random_draws.restored(part.engine.fallback, random_nodes)
                stack.enter_context(staged(spare, surveys, spares[part]))
                stages[-1]["fallback"] = spares[part].name
        grade = grade_chain(split, files, model, session)
        text = _CHAIN.format(
            stages=pprint.pformat(stages, width=100, compact=True, sort_dicts=False),
            main=output.name,
            fits=inspect.getsource(fits),
            outputs=list(split.whole.problem.graph.outputs),
        )
        stack.enter_context(staged_text(text, script_path(output)))
    return grade


def _entry(part: SplitPart, graph: Graph, path: Path) -> dict[str, object]:
    entry = {
        "file": path.name,
        "engine": part.engine is not None,
        "inputs": list(graph.inputs),
        "outputs": list(graph.outputs),
    }
    if part.engine is None:
        return entry
    sizes, values = zip(*limits(graph, part.engine.result.draft.problem.profiles), strict=True)
    return {**entry, "sizes": list(sizes), "values": list(values)}
