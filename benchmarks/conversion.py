"""Sets `fix --fp16` beside AutoCast and a plain conversion, on what `trained_models` exported.

    python -m benchmarks.conversion convert FOLDER --autocast PYTHON
    python -m benchmarks.conversion unseen FOLDER [--candidate tensorrt-rtx]
    python -m benchmarks.conversion growth FOLDER
    python -m benchmarks.conversion strip FOLDER --to SMALL

`convert` writes the three models, and PYTHON is an interpreter that has nvidia-modelopt. `unseen`
gives their errors on the unseen inputs, simulated on the reference. `growth` tells how far those
inputs exceed the samples, which is what the margin is chosen by. `strip` leaves out the weights, so
that the graphs can be taken to a GPU for `benchmarks.latency`.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

from bisect_trt.conversion.guards import masked_tensors
from bisect_trt.conversion.margin import nearest_limit, protected
from bisect_trt.conversion.study import like_the_engine, whole
from bisect_trt.core.experiment import BuildConfig, EngineInfo
from bisect_trt.core.options import Request
from bisect_trt.diagnose.record import Record
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.graph import precision
from bisect_trt.graph.index import Graph
from bisect_trt.graph.load import prepare, read_model
from bisect_trt.graph.weights import all_tensors
from bisect_trt.numerics.evaluation import Question, Rounding
from bisect_trt.session.start import budget_of, start_sessions
from bisect_trt.system.scratch import scratch_folder
from bisect_trt.thresholds import RANGE_MARGIN
from tests.simulation.plain_fp16 import converted

CONVERTERS = ("plain", "autocast", "ours")
STRIPPED = "stripped"  # The doc string of a weight that has lost its values.
_LARGE_WEIGHT = 2048  # Elements.
_BATCH = 40
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_NOTABLE_PEAK = 16  # A smaller value would have to grow 4,000 times to overflow.


def convert(folder, arguments):
    source, samples = folder / "fp32.onnx", folder / "samples"
    if not (folder / "plain.onnx").exists():
        onnx.save(converted(onnx.load(source)), folder / "plain.onnx")
    if arguments.autocast and not (folder / "autocast.onnx").exists():
        flags = ["--onnx_path", source, "--calibration_data", samples, "--keep_io_types"]
        flags += ["--output_path", folder / "autocast.onnx", "--providers", "cpu"]
        subprocess.run([arguments.autocast, "-m", "modelopt.onnx.autocast", *flags], check=True)
    if not (folder / "ours.onnx").exists():
        flags = ["--input", samples, "--fp16", "--allow-unverified", "--no-journal"]
        flags += ["--json", folder / "ours.json", "-o", folder / "ours.onnx"]
        subprocess.run([sys.executable, "-m", "bisect_trt", "fix", source, *flags], check=True)


def _evaluations(path, batches, question):
    with scratch_folder() as scratch:
        graph = prepare(read_model(path), path, scratch)
        interpreter = Interpreter(graph, Kernels("cpu"), 23)
        for feeds in batches:
            experiment = dataclasses.replace(whole(graph, BuildConfig()), feeds=feeds)
            yield interpreter(experiment, question)


def _batches(folder):
    inputs = dict(np.load(folder / "unseen.npz"))
    count = len(next(iter(inputs.values())))
    return [{n: v[at : at + _BATCH] for n, v in inputs.items()} for at in range(0, count, _BATCH)]


def _outputs(path, batches, question, candidate=None):
    if candidate:
        with on_engine(path, candidate) as run:
            parts = [{n: v.copy() for n, v in run(feeds).tensors.items()} for feeds in batches]
    else:
        parts = [found.tensors for found in _evaluations(path, batches, question)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@contextlib.contextmanager
def on_engine(path, candidate):
    """Gives a function from feeds to the outcome."""
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        request = Request(path, candidate=candidate, workers=1, no_journal=True)
        record = Record(budget_of(request))
        session = start_sessions(request, record, scratch, stack)[0]
        graph = prepare(read_model(path), path, scratch)
        oracle, everything = session.context(graph, record).oracle, whole(graph, BuildConfig())
        yield lambda feeds: oracle(dataclasses.replace(everything, feeds=feeds))


def errors_by_input(right, found):
    """The relative L2 error of each row's worst output. Infinite if it is not finite."""
    errors = []
    for name, value in right.items():
        one, other = (
            each.reshape(len(each), -1).astype(np.float64) for each in (value, found[name])
        )
        with np.errstate(invalid="ignore"):
            errors.append(np.linalg.norm(other - one, axis=1) / np.linalg.norm(one, axis=1))
    return np.nan_to_num(np.max(errors, axis=0), nan=math.inf, posinf=math.inf)


def summary(errors):
    finite = errors[np.isfinite(errors)]
    sizes = f"median {np.median(finite):.1e}, worst {finite.max():.1e}" if finite.size else ""
    return f"{errors.size - finite.size} of {errors.size} not finite; {sizes}"


def unseen(folder, arguments):
    batches = _batches(folder)
    if not (saved := folder / "unseen_outputs.npz").exists():
        np.savez(saved, **_outputs(folder / "fp32.onnx", batches, Question()))
    right = dict(np.load(saved))
    as_tensorrt = like_the_engine(EngineInfo("TensorRT"), Rounding())
    for name in arguments.converters:
        found = _outputs(folder / f"{name}.onnx", batches, as_tensorrt, arguments.candidate)
        errors = errors_by_input(right, found)
        np.save(folder / f"{name}.errors.npy", errors)
        line = f"{folder.name} {name}: {summary(errors)}"
        if name == "ours":
            fix = json.loads((folder / "ours.json").read_text())["fix"]
            on_samples, varied = max(each["error"] for each in fix["after"]), fix["varied"]
            told = {"samples": on_samples, f"{varied['inputs']} varied": varied["error"]}
            for where, error in told.items():
                line += f"; {error:.1e} on {where}, {(errors > 3 * error).sum()} over thrice that"
        print(line, flush=True)


def growth(folder, arguments):
    """The most that any tensor grows, from one sample and from all."""
    samples = [dict(np.load(path)) for path in sorted((folder / "samples").glob("*.npz"))]
    runs = list(
        _evaluations(folder / "fp32.onnx", samples + _batches(folder), Question(ranges=True))
    )
    graph = Graph(onnx.load(folder / "fp32.onnx"), folder)
    masks = masked_tensors(graph)
    names = [n for n in graph.producer if not graph.is_derived(n) and n not in masks]
    peaks = np.array([[found.facts[name].peak for name in names] for found in runs])
    given, later = peaks[: len(samples)], peaks[len(samples) :].max(axis=0)
    notable = later > _NOTABLE_PEAK
    ratios = later[notable] / np.maximum(given[:, notable], 1e-9)
    from_all = ratios.min(axis=0)
    worst = np.array(names)[notable][from_all.argmax()]
    from_one = ", ".join(f"{ratio:.1f}" for ratio in sorted(ratios.max(axis=1)))
    print(f"{folder.name}: {from_all.max():.1f} times, in {worst}; from one sample {from_one}")

    formats = precision.low_nodes(graph, whole(graph, BuildConfig("fp16")))
    unseen_peaks, shares = defaultdict(float, zip(names, later, strict=True)), []
    for row, found in zip(given, runs, strict=False):
        peaks = defaultdict(float, zip(names, row, strict=True))
        kept = protected(graph, formats, peaks.__getitem__, found.facts, RANGE_MARGIN)
        shares.append(nearest_limit(graph, formats, unseen_peaks.__getitem__, kept).share)
    print(f"  converted from any one sample, it reaches at most {max(shares):.0%} of the range")


def strip(folder, arguments):
    (small := arguments.to / folder.name).mkdir(parents=True, exist_ok=True)
    models = {name: onnx.load(folder / f"{name}.onnx") for name in ("fp32", *arguments.converters)}
    models["sums"] = converted(models["fp32"], sums=True)
    for name, model in models.items():
        for tensor in all_tensors(model.graph):
            if math.prod(tensor.dims) > _LARGE_WEIGHT and tensor.data_type in _FLOATS:
                tensor.ClearField("raw_data")
                tensor.doc_string = STRIPPED
        (small / f"{name}.onnx").write_bytes(model.SerializeToString())
    np.savez_compressed(small / "input.npz", **np.load(folder / "samples" / "0.npz"))


def main():
    steps = {step.__name__: step for step in (convert, unseen, growth, strip)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", help="default: all in the folder")
    parser.add_argument("--converters", nargs="+", default=CONVERTERS)
    parser.add_argument("--autocast", metavar="PYTHON")
    parser.add_argument("--candidate", help="for `unseen`: this engine, and not the simulation")
    parser.add_argument("--to", type=Path)
    arguments = parser.parse_args()
    for name in arguments.models or sorted(path.name for path in arguments.folder.iterdir()):
        steps[arguments.step](arguments.folder / name, arguments)


if __name__ == "__main__":
    main()
