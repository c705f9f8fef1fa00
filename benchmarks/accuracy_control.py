"""Our repair of a model that ONNX Runtime's defaults quantised, beside NNCF's accuracy control.

    python -m benchmarks.accuracy_control FOLDER MAX_ERROR

FOLDER is from `benchmarks.trained_classifiers`. Both tools calibrate on the same inputs, are given
the same others with the same limit, and are scored on the rest. Needs nncf.
"""

import argparse
import contextlib
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import CalibrationDataReader, quantize_static

from bisect_trt.engines.capacity import cores
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.engines.reference.whole import WholeRunner
from bisect_trt.fix.write import staged
from bisect_trt.graph.index import Graph
from bisect_trt.graph.load import prepare, read_model
from bisect_trt.quantisation.loss import Limit
from bisect_trt.quantisation.quantisers import LAYERS, find_quantisers, operands
from bisect_trt.quantisation.repair import repairs
from bisect_trt.quantisation.study import Study

CALIBRATION, GIVEN = 32, 64


class Reader(CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def load(path, scratch):
    return prepare(read_model(path), path, scratch)


def study_of(path, original, samples, limit, scratch):
    def reference(model, folder):
        return WholeRunner(model, folder, Kernels())

    return Study(load(path, scratch), load(original, scratch), samples, limit, reference, scratch)


def with_ours(original, quantised, given, limit, target):
    """The search of `fix`, without the engine's part, which NNCF has no counterpart for."""
    study = study_of(quantised, original, given, Limit(limit), target.parent)
    deployed = study.variants.to_deploy(next(repairs(study)).plan)
    with staged(Graph(deployed, study.variants.folder), [], target):
        pass


def with_nncf(original, calibration, given, limit, target, seconds):
    os.environ["NNCF_CI"] = "1"  # No telemetry.
    import nncf

    deadline, model = time.monotonic() + seconds, onnx.load(original)
    expected = logits(model, given)

    def validate(candidate, positions):
        if time.monotonic() > deadline:
            raise TimeoutError
        positions = list(positions)
        wanted, actual = expected[positions], logits(candidate, [given[i] for i in positions])
        each = [1 - error(*pair) for pair in zip(wanted, actual, strict=True)]
        return 1 - error(wanted, actual), each

    attends = any(node.op_type == "Softmax" for node in model.graph.node)
    restored = nncf.quantize_with_accuracy_control(
        model,
        nncf.Dataset(calibration),
        nncf.Dataset(range(len(given)), given.__getitem__),
        validate,
        max_drop=limit,
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            ranking_subset_size=8,  # As many as we rank by at most. Its default is slower.
            num_ranking_workers=1,
        ),
    )
    onnx.save(restored, target)


def logits(model, samples):
    options = ort.SessionOptions()
    options.intra_op_num_threads = cores()
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return np.concatenate([session.run(None, sample)[0] for sample in samples])


def error(expected, actual):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def score(path, unseen, expected, scratch):
    """On the reference, which follows the Q/DQ nodes to the letter."""
    graph = load(path, scratch)
    study = Study(graph, None, unseen, Limit(), None, scratch)
    run = WholeRunner(
        study.variants.to_simulate({}, graph.outputs), study.variants.folder, Kernels()
    )
    actual = np.concatenate([run(sample)[graph.outputs[0]] for sample in unseen])
    left = sum(len(own) == 2 for own in operands(find_quantisers(graph)).values())
    layers = sum(node.op_type in LAYERS for node in graph.nodes)
    same = np.mean(actual.argmax(1) == expected.argmax(1))
    return f"{left} of {layers} | {error(expected, actual):.3f} | {same:.1%}"


@contextlib.contextmanager
def timed(times):
    wall, cpu = time.monotonic(), time.process_time()
    try:
        yield
    finally:
        times += [time.monotonic() - wall, time.process_time() - cpu]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("limit", type=float)
    parser.add_argument("--nncf-seconds", type=float, default=1200, help="then it is stopped")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    ort.set_default_logger_severity(3)
    original, inputs = (
        arguments.folder / "float.onnx",
        dict(np.load(arguments.folder / "inputs.npz")),
    )
    count = len(next(iter(inputs.values())))
    samples = [{name: value[i : i + 1] for name, value in inputs.items()} for i in range(count)]
    calibration, given, unseen = np.split(np.array(samples), [CALIBRATION, CALIBRATION + GIVEN])
    calibration, given, unseen = list(calibration), list(given), list(unseen)
    expected = logits(onnx.load(original), unseen)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        default, ours, theirs = (scratch / f"{stem}.onnx" for stem in ("default", "ours", "nncf"))

        def report(title, path, times):
            scored = score(path, unseen, expected, scratch) if path.exists() else "stopped | | "
            wall, cpu = sum(times[::2]), sum(times[1::2])
            print(f"| {title} | {scored} | {wall:.0f} | {cpu:.0f} |", flush=True)

        print(
            f"| | Layers quantised | Error | Same label, of {len(unseen)} | Seconds | CPU seconds |"
        )
        with timed(times := []):
            quantize_static(original, default, Reader(calibration))
        report("ONNX Runtime's defaults", default, times)
        with timed(times):
            with_ours(original, default, given, arguments.limit, ours)
        report("The same, then our repair", ours, times)
        with timed(times := []), contextlib.suppress(TimeoutError):
            with_nncf(original, calibration, given, arguments.limit, theirs, arguments.nncf_seconds)
        report("NNCF", theirs, times)


if __name__ == "__main__":
    main()
