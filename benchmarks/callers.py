"""How often `--actual` names a caller's mistake: for real mistakes, for faults, and for noise.

    python -m benchmarks.callers [FOLDER...]

Each folder has a model.onnx and its bug.npy or bug.npz, as the fixtures do. The application is
simulated: ONNX Runtime, on a mistaken input or with one inner tensor spoilt, with its results
moved by 0.03%. No engine is run, so that nothing but the values can clear the caller.
"""

import collections
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from bisect_trt.core.experiment import EngineInfo, Outcome, Status
from bisect_trt.inputs.files import Stored
from tests.simulation.harness import simulate

PLACES = 3  # Inner tensors that are spoilt, in each model and each way.
RANDOM = np.random.default_rng(0)


class NoGpu:
    info = EngineInfo("simulated", cannot_run="there is no GPU")

    def build(self, build):
        return Outcome(Status.BUILT)


def memory(content, like):
    held = content.tobytes()[: like.nbytes].ljust(like.nbytes, b"\0")
    return np.frombuffer(held, like.dtype).reshape(like.shape)


def channels_last(value):
    return memory(np.moveaxis(value, 1, -1), value) if value.ndim > 2 else value


def reversed_channels(value):
    return value[:, ::-1].copy() if value.ndim > 2 and value.shape[1] == 3 else value


def first_row(value):
    return memory(value[:1], value) if value.ndim > 1 else value


def in_another_type(value):
    other = {"float32": "f2", "int64": "i4"}.get(value.dtype.name, value.dtype)
    return memory(value.astype(other), value)


def noisy(value, size):
    return (value * (1 + size * RANDOM.normal(size=value.shape))).astype(value.dtype)


MISTAKES = {
    "layout": channels_last,
    "channel order": reversed_channels,
    "first row": first_row,
    "element type": in_another_type,
}
FAULTS = [
    lambda value: value * 2,
    lambda value: -value,
    lambda value: value * 0,
    lambda value: noisy(value, 0.5),
    lambda value: np.roll(value, 1),
    lambda value: memory(value.T, value),
    lambda value: np.concatenate([value[:1], noisy(value[1:], 1)]),
    channels_last,
    first_row,
]


def run(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    try:
        results = session.run(None, feeds)
    except Exception:  # A mistake may put an index out of range, and then there are no outputs.
        return None
    return dict(zip((output.name for output in model.graph.output), results, strict=True))


def spoilt(model, feeds, node, fault):
    """The outputs, with that node's first result changed. None if it is no float tensor."""
    name = model.graph.node[node].output[0]
    marked, fed = (onnx.ModelProto.FromString(model.SerializeToString()) for _ in range(2))
    marked.graph.output.add(name=name)
    value = run(marked, feeds)[name]
    if value.dtype.kind != "f" or value.ndim < 2:
        return None
    fed.graph.node[node].output[0] = f"{name} unused"
    element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    fed.graph.input.append(onnx.helper.make_tensor_value_info(name, element, value.shape))
    return run(fed, {**feeds, name: np.ascontiguousarray(fault(value))})


def cases(model, feeds):
    """What was done, the mistake that it is, and the outputs."""
    right = run(model, feeds)
    for kind, make in MISTAKES.items():
        if any(not np.array_equal(make(v), v, equal_nan=True) for v in feeds.values()):
            yield "mistake in feeding", kind, run(model, {n: make(v) for n, v in feeds.items()})
        if kind != "element type":
            yield "mistake in reading", kind, {n: make(v) for n, v in right.items()}
    ends = {output.name for output in model.graph.output}
    inner = [i for i, node in enumerate(model.graph.node) if node.output[0] not in ends]
    for number, fault in enumerate(FAULTS):
        for node in RANDOM.permutation(inner)[:PLACES]:
            where = f"fault {number} at {model.graph.node[node].name}"
            yield "fault", where, spoilt(model, feeds, node, fault)
    for size in (1e-3, 1e-2, 1e-1):
        yield "noise", size, {n: noisy(v, size) for n, v in right.items() if v.dtype.kind == "f"}


def main(folders):
    counts = collections.defaultdict(collections.Counter)
    for folder in folders:
        model, stored = onnx.load(folder / "model.onnx"), np.load(next(folder.glob("bug.np?")))
        feeds = dict(stored) if hasattr(stored, "files") else {model.graph.input[0].name: stored}
        for group, done, outputs in (case for case in cases(model, feeds) if case[2]):
            actual = {
                name: Stored(name, noisy(v, 3e-4) if v.dtype.kind == "f" else v, Path())
                for name, v in outputs.items()
            }
            found = simulate(model, feeds, NoGpu(), actual=actual)
            named = [f.cause for f in found.findings if f.kind == "caller"]
            result = "named" if named else "not named"
            if named and group.startswith("mistake") and named != [done]:
                result = "named otherwise"
            if "can look the same" in found.summary:
                result = "told as a likeness"
            if not named and found.actual.state == "rounding":
                result = "within rounding"
            counts[group][result] += 1
            if result in ("named otherwise", "not named" if "mistake" in group else "named"):
                print(f"{folder.name}, {group}, {done}: {found.summary}", flush=True)
    for group, results in counts.items():
        print(f"{group}: {results.total()} cases, {dict(results)}")


if __name__ == "__main__":
    models = Path("fixtures").glob("*/model.onnx")
    fixtures = sorted(file.parent for file in models if any(file.parent.glob("bug.np?")))
    with np.errstate(all="ignore"):
        main(list(map(Path, sys.argv[1:])) or fixtures)
