"""Runs the command on real architectures in FP32 and FP16, and with real faults buried in them.

python -m benchmarks.architectures FOLDER [--jobs 6] [--only PATTERN]
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import buried, zoo
from fixtures import faults

BATCH_32 = ["--minShapes=x:1x3x224x224", "--optShapes=x:32x3x224x224", "--maxShapes=x:32x3x224x224"]


# The architecture, the operator after which the fault goes, the fault, and its nodes.
BURIED = (
    ("resnet50", "Relu", buried.group_norm, ["norm"]),
    ("googlenet", "Concat", buried.padded_upsample, ["up1", "features", "pad", "up2"]),
    ("bert", "LayerNormalization", faults.large_logit, ["log_sum"]),
)


def prepare(name, folder):
    """Exports one architecture, and returns its runs: a title, a model, flags and an answer."""
    model = folder / f"{name}.onnx"
    if not model.exists():
        subprocess.run(
            [sys.executable, "-m", "benchmarks.zoo", folder, name], check=True, capture_output=True
        )
    variants = {name: model}
    if name == "maxvit":
        variants["maxvit, lower case"] = folder / "maxvit_lower.onnx"
        zoo.lower_case_einsums(model, variants["maxvit, lower case"])
    flags = ["--input", folder / f"{name}.npz", *(BATCH_32 if name == "maxvit" else ())]
    runs = [
        (f"{title}, {precision}", path, [*flags, *extra], None)
        for title, path in reversed(variants.items())
        for precision, extra in (("FP32", []), ("FP16", ["--fp16"]))
    ]
    for host, op_type, fault, answer in BURIED:
        if host == name:
            buried.bury(model, folder / f"{name}_buried.onnx", op_type, fault)
            shutil.rmtree(bundle := folder / f"{name}_bundle", ignore_errors=True)
            extra = ["--bundle", bundle] if name == "bert" else []
            runs.append(
                (f"{name}, buried fault", folder / f"{name}_buried.onnx", flags + extra, answer)
            )
    return runs


def run(title, model, flags, answer, limit):
    saved = model.with_name(re.sub(r"\W+", "_", title) + ".json")
    command = [
        sys.executable,
        "-m",
        "bisect_trt",
        "run",
        model,
        *flags,
        "--json",
        saved,
        "--no-journal",
    ]
    result = subprocess.run([*command, "--time-limit", str(limit)], capture_output=True, text=True)
    if "Traceback" in result.stderr or not saved.exists():
        print(f"| {title} | FAILED: {result.stderr[-600:]} |", flush=True)
        return
    found = json.loads(saved.read_text())
    errors = [output["error"] for output in found["outputs"]]
    error = "" if not errors else "NaN" if None in errors else f"{max(errors):.1e}"
    said = "" if found["verdict"] == "agree" else found["summary"][:160]
    if answer is not None:
        steady = [f for f in found["findings"] if f["kind"] != "nondeterministic"]
        named = [(f["proven"], [node["name"] for node in f["nodes"]]) for f in steady]
        said = "exact and proven" if named == [(True, answer)] else f"NOT EXACT: {named} {said}"
        said += ", beside a race" * (steady != found["findings"])
        said += "".join(f". {note}" for note in found["notes"] if note.startswith("Bundle"))
    said += "".join(f" Warning: {warning[:200]}" for warning in found["warnings"])
    reach = (found["reach"] or {}).get("error")
    cells = (title, found["model"].get("nodes"), found["verdict"], error)
    cells += (f"{reach:.1%}" if reach else "", found["cost"]["builds"])
    print(
        "| " + " | ".join(map(str, (*cells, round(found["cost"]["seconds"]), said))) + " |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count() // 2)
    parser.add_argument("--only", default="", help="a pattern for the architectures' names")
    parser.add_argument("--time-limit", type=float, default=900)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    names = [name for name in zoo.ARCHITECTURES if re.search(arguments.only, name)]
    print("| Model | Nodes | Verdict | Error | Reach | Builds | Seconds | Finding |")
    with ThreadPoolExecutor(arguments.jobs) as pool:

        def start(name):
            return [
                pool.submit(run, *r, arguments.time_limit) for r in prepare(name, arguments.folder)
            ]

        for futures in list(pool.map(start, sorted(names, key=lambda name: name != "maxvit"))):
            for future in futures:
                future.result()


if __name__ == "__main__":
    main()
