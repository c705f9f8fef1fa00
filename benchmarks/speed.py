"""Time to the verdict, beside Polygraphy's `debug reduce`, on real faults in real architectures.

    python -m benchmarks.speed FOLDER [--limit SECONDS] [--only-ours]

Ours and the floor run one at a time. Polygraphy then runs on the three models side by side.
Needs a GPU, TensorRT-RTX 1.6, psutil, onnx-graphsurgeon, and what `benchmarks.zoo` needs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from benchmarks import buried, zoo
from benchmarks.meter import measure
from bisect_trt.core import findings
from fixtures import faults
from tests.simulation.harness import whole_builds

# The architecture, the operator after which the fault goes, the fault, and its nodes.
CASES = (
    ("efficientnet", "Add", buried.padded_upsample, ["up1", "features", "pad", "up2"]),
    ("gpt2", "LayerNormalization", faults.large_logit, ["log_sum"]),
    ("maxvit", "Conv", buried.group_norm, ["norm"]),
)
# This and AlexNet are so shallow that their outputs rule out a faint fault.
TINY = Path(__file__).parents[1] / "fixtures" / "healthy_mask"
# An expert's environment has no PyTorch, which Polygraphy would import at every start.
POLYGRAPHY = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from polygraphy.tools import main; sys.exit(main())",
]
BOTH_ENGINES = ["--trt", "--tf32", "--onnxrt"]
COMPARE = ["--compare-func-script", Path(__file__).with_name("polygraphy_check.py").absolute()]


def prepare(folder, name, op_type=None, fault=None):
    healthy = folder / f"{name}.onnx"
    if not healthy.exists():
        export = [sys.executable, "-m", "benchmarks.zoo", folder, name]
        subprocess.run(export, check=True, capture_output=True)
    zoo.lower_case_einsums(healthy, folder / f"{name}_healthy.onnx")
    if fault:
        buried.bury(folder / f"{name}_healthy.onnx", folder / f"{name}_buried.onnx", op_type, fault)
    write_loader(folder, name)


def write_loader(folder, name):
    data = str(folder / f"{name}.npz")
    loader = f"import numpy\ndef load_data():\n    yield dict(numpy.load({data!r}))\n"
    (folder / f"{name}_loader.py").write_text(loader)


def cold(folder, title, commands, limit):
    """In a new folder, with caches of its own that start empty."""
    work = Path(tempfile.mkdtemp(prefix=f"{title}-", dir=folder))
    caches = {"XDG_CACHE_HOME": str(work), "CUDA_CACHE_PATH": str(work / "cuda")}
    path = os.pathsep.join(filter(None, (os.getcwd(), os.environ.get("PYTHONPATH"))))
    variables = {**os.environ, **caches, "POLYGRAPHY_USE_TENSORRT_RTX": "1", "PYTHONPATH": path}
    return work, measure(commands, limit, work / "log.txt", cwd=work, env=variables)


def ours(folder, name, variant, limit):
    flags = ["--input", folder / f"{name}.npz", "--json", "found.json"]
    command = [sys.executable, "-m", "bisect_trt", "run", folder / f"{name}_{variant}.onnx", *flags]
    work, usage = cold(folder, f"{name}-{variant}", [command], limit)
    return findings.load(work / "found.json"), usage


def floor(folder, name, limit):
    """One plain build and run, and one pass of ONNX Runtime, in a fresh process."""
    model, data = folder / f"{name}_healthy.onnx", folder / f"{name}_loader.py"
    command = [*POLYGRAPHY, "run", model, *BOTH_ENGINES, "--data-loader-script", data, *COMPARE]
    return cold(folder, f"{name}-floor", [command], limit)[1]


def theirs(folder, name, limit):
    """The steps of Polygraphy's example `debug/02_reducing_failing_onnx_models`."""
    with np.load(folder / f"{name}.npz") as feeds:
        shapes = [f"{key}:{list(value.shape)}".replace(" ", "") for key, value in feeds.items()]
    layerwise = ["--load-inputs", "layerwise.json"]
    steps = (
        f"surgeon sanitize ../{name}_buried.onnx -o folded.onnx --fold-constants "
        f"--override-input-shapes {' '.join(shapes)}",
        f"run folded.onnx --onnxrt --data-loader-script ../{name}_loader.py "
        "--save-inputs inputs.json --onnx-outputs mark all --save-outputs golden.json",
        "data merge inputs.json golden.json -o layerwise.json",
    )
    check = [*POLYGRAPHY, "run", "polygraphy_debug.onnx", *BOTH_ENGINES, *layerwise, *COMPARE]
    reduce = ["debug", "reduce", "folded.onnx", "-o", "reduced.onnx", "--mode", "bisect"]
    commands = [[*POLYGRAPHY, *step.split()] for step in steps]
    commands.append([*POLYGRAPHY, *reduce, *layerwise, "--check", *check])
    work, usage = cold(folder, f"{name}-polygraphy", commands, limit)
    builds = len(re.findall(r"(?:PASSED|FAILED) \| Iteration", (work / "log.txt").read_text()))
    reduced = work / "reduced.onnx"
    left = [node.name for node in onnx.load(reduced).graph.node] if reduced.exists() else None
    return left, builds, usage


def row(name, tool, answer, builds, usage):
    seconds = f"{'over ' * usage.stopped}{usage.seconds:.0f}"
    memory = (f"{size / 1e9:.1f}" for size in (usage.host_bytes, usage.gpu_bytes))
    print(
        "|", " | ".join(map(str, (name, tool, answer, seconds, builds, *memory))), "|", flush=True
    )


def beside_the_floor(folder, case, limit):
    name, _, _, culprits = case
    found, faulty = ours(folder, name, "buried", limit)
    named = [(each.proven, [node.name for node in each.nodes]) for each in found.findings]
    answer = "exact, proven" if named == [(True, culprits)] else f"NOT EXACT: {named}"
    row(name, "bisect-trt", answer, found.cost.builds, faulty)
    plain = when_healthy(folder, name, limit)
    print(
        f"{name}, faulty: {faulty.seconds:.1f} s, {faulty.seconds / plain:.2f} times the floor, "
        f"{whole_builds(found):.2f} whole builds, {found.cost.unused_builds} builds unused, own "
        f"time {faulty.own_seconds / faulty.seconds:.0%}",
        flush=True,
    )
    return faulty.seconds


def when_healthy(folder, name, limit):
    """Prints what the healthy model costs, and returns the floor's seconds."""
    plain = floor(folder, name, limit).seconds
    found, usage = ours(folder, name, "healthy", limit)
    print(
        f"{name}, {found.model['nodes']} nodes, healthy ({found.verdict}): {usage.seconds:.1f} s, "
        f"{usage.seconds / plain:.2f} times the floor of {plain:.1f} s, "
        f"{whole_builds(found):.2f} whole builds",
        flush=True,
    )
    return plain


def prepare_tiny(folder):
    shutil.copy(TINY / "model.onnx", folder / "tiny_healthy.onnx")
    np.savez(folder / "tiny.npz", x=np.load(TINY / "bug.npy"))
    write_loader(folder, "tiny")


def with_polygraphy(folder, case, limit):
    name, _, _, culprits = case
    left, builds, usage = theirs(folder, name, limit)
    held = len(set(culprits).intersection(left or ()))
    answer = "none" if left is None else f"{len(left)} nodes, {held} of the fault's"
    row(name, "Polygraphy", answer, builds, usage)
    return usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=float, default=3600, help="seconds for each tool and model")
    parser.add_argument("--only-ours", action="store_true", help="and the floor")
    arguments = parser.parse_args()
    folder, limit = arguments.folder.absolute(), arguments.limit
    folder.mkdir(exist_ok=True)
    prepare_tiny(folder)
    with ThreadPoolExecutor(len(CASES) + 1) as pool:
        list(pool.map(lambda case: prepare(folder, *case[:3]), [*CASES, ["alexnet"]]))
        for name in ("tiny", "alexnet"):
            when_healthy(folder, name, limit)
        print("| Model | Tool | Answer | Seconds | Builds | Host GB | GPU GB |")
        seconds = [beside_the_floor(folder, case, limit) for case in CASES]
        if arguments.only_ours:
            return
        usages = list(pool.map(lambda case: with_polygraphy(folder, case, limit), CASES))
    ratios = np.array([usage.seconds for usage in usages]) / seconds
    mean, stopped = np.exp(np.mean(np.log(ratios))), any(usage.stopped for usage in usages)
    print(f"Faster by {np.round(ratios, 1)}: geometric mean {'over ' * stopped}{mean:.1f}")


if __name__ == "__main__":
    main()
