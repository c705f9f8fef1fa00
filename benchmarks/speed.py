"""Time to the verdict, beside Polygraphy's `debug reduce`, on real faults in real architectures.

    python -m benchmarks.speed FOLDER [--limit SECONDS] [--together] [--only-ours]

Needs a GPU, TensorRT-RTX 1.6, psutil, onnx-graphsurgeon, and what `benchmarks.zoo` needs.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from benchmarks import buried, zoo
from benchmarks.meter import measure

# The architecture, the operator after which the fault goes, the fault, and its nodes.
CASES = (
    ("efficientnet", "Add", buried.padded_upsample, ["up1", "features", "pad", "up2"]),
    ("gpt2", "LayerNormalization", buried.large_logit, ["log_sum"]),
    ("maxvit", "Conv", buried.group_norm, ["norm"]),
)
# An expert's environment has no PyTorch, which Polygraphy would import at every start.
POLYGRAPHY = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from polygraphy.tools import main; sys.exit(main())",
]
BOTH_ENGINES = ["--trt", "--tf32", "--onnxrt"]
COMPARE = ["--compare-func-script", Path(__file__).with_name("polygraphy_check.py").absolute()]


def prepare(folder, name, op_type, fault):
    healthy = folder / f"{name}.onnx"
    if not healthy.exists():
        export = [sys.executable, "-m", "benchmarks.zoo", folder, name]
        subprocess.run(export, check=True, capture_output=True)
    zoo.lower_case_einsums(healthy, folder / f"{name}_healthy.onnx")
    buried.bury(folder / f"{name}_healthy.onnx", folder / f"{name}_buried.onnx", op_type, fault)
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
    return json.loads((work / "found.json").read_text()), usage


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


def compare(folder, case, limit, together, only_ours):
    name, op_type, fault, culprits = case
    prepare(folder, name, op_type, fault)
    with ThreadPoolExecutor(1) as pool:
        polygraphy = pool.submit((lambda *_: None) if only_ours else theirs, folder, name, limit)
        if not together:
            polygraphy.result()
        found, faulty = ours(folder, name, "buried", limit)
        named = [(f["proven"], [node["name"] for node in f["nodes"]]) for f in found["findings"]]
        answer = "exact, proven" if named == [(True, culprits)] else f"NOT EXACT: {named}"
        title = f"{name}, {found['model']['nodes']}"
        row(title, "bisect-trt", answer, found["cost"]["builds"], faulty)
        plain = floor(folder, name, limit)
        clean, healthy = ours(folder, name, "healthy", limit)
        print(
            f"{title}: floor {plain.seconds:.1f} s; fault {faulty.seconds / plain.seconds:.2f} "
            f"times that, own time {faulty.own_seconds / faulty.seconds:.0%}, "
            f"{found['cost']['unused_builds']} builds unused; healthy ({clean['verdict']}) "
            f"{healthy.seconds / plain.seconds:.2f} times, in {clean['cost']['builds']} builds",
            flush=True,
        )
    if only_ours:
        return None
    left, builds, usage = polygraphy.result()
    answer = (
        "none"
        if left is None
        else f"{len(left)} nodes, {len(set(culprits) & set(left))} of the fault's"
    )
    row(title, "Polygraphy", answer, builds, usage)
    return usage.seconds / faulty.seconds, usage.stopped


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=float, default=3600, help="seconds for each tool and model")
    parser.add_argument("--together", action="store_true", help="all at once, on a busier machine")
    parser.add_argument("--only-ours", action="store_true", help="and the floor")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(exist_ok=True)
    print("| Model, nodes | Tool | Answer | Seconds | Builds | Host GB | GPU GB |")
    with ThreadPoolExecutor(len(CASES) if arguments.together else 1) as pool:
        how = arguments.limit, arguments.together, arguments.only_ours
        results = list(pool.map(lambda case: compare(folder, case, *how), CASES))
    if arguments.only_ours:
        return
    ratios, stopped = zip(*results, strict=True)
    mean = np.exp(np.mean(np.log(ratios)))
    print(f"Faster by {np.round(ratios, 1)}: geometric mean {'over ' * any(stopped)}{mean:.1f}")


if __name__ == "__main__":
    main()
