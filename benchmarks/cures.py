"""Has `fix` repair real networks that TensorRT-RTX gets wrong, and checks what it writes.

    python -m benchmarks.cures FOLDER [--jobs 3] [--only PATTERN]

The check, the floor and the latencies come from `benchmarks.steady`, which has none of our code.
A try whose result is in FOLDER is not made again.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import catalogue, steady, zoo
from benchmarks.architectures import BATCH_32

RACING_BATCH = 8  # MaxViT's runs differ from this batch on.


@dataclass(frozen=True)
class Case:
    name: str
    tries: int = 1
    fp16: bool = False
    batch: int = 0  # The largest of its profile, if it has one.


CASES = (
    Case("maxvit", batch=32),
    Case("pvt_v2_b0", fp16=True),
    Case("resnet50"),
    Case("resnext50_32x4d", 5),
    Case("hrnet_w18_small", 5),
    Case("halonet26t", 5),
)


def exported(name, folder):
    """The model's path, or None if PyTorch cannot export it."""
    module = "benchmarks.zoo" if name in zoo.ARCHITECTURES else "benchmarks.catalogue"
    path = catalogue.path_of(name, folder)
    if not path.with_suffix(".npz").exists():
        quiet = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"}
        subprocess.run([sys.executable, "-m", module, folder, name], capture_output=True, env=quiet)
    return path if path.with_suffix(".npz").exists() else None


def fix(model, title, flags):
    """Returns the written model or None, the seconds that it took, and the findings."""
    written, saved = (model.with_name(title + suffix) for suffix in (".fixed.onnx", ".json"))
    written.unlink(missing_ok=True)
    command = [sys.executable, "-m", "bisect_trt", "fix", model, "-o", written, "--json", saved]
    command += ["--input", model.with_suffix(".npz"), "--no-journal", *flags]
    began = time.perf_counter()
    ended = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    saved.with_suffix(".txt").write_text(ended.stderr + ended.stdout)
    return written if written.exists() else None, seconds, json.loads(saved.read_text())


def what_it_did(findings):
    done = findings.get("fix") or findings
    return "; ".join(done.get("changes", ()))[:200] or done["summary"][:200]


def _baseline(case, model):
    """The model that the engine takes unchanged, and an input on which it is wrong."""
    if not case.batch:
        return model, model.with_suffix(".npz")
    zoo.lower_case_einsums(model, lower := model.with_name("maxvit_lower.onnx"))
    images = np.random.default_rng(0).standard_normal((RACING_BATCH, *zoo.IMAGE[1:]), np.float32)
    np.savez(lower.with_suffix(".npz"), x=images)
    return lower, lower.with_suffix(".npz")


def _try(case, number, model, limit):
    """The floor is taken just before, so that both have the same load beside them."""
    title = f"{case.name}.{number}"
    timings = (model := model.result()).with_name(f"{title}.seconds")
    if not timings.exists():
        precision = ["--fp16"] if case.fp16 else []
        plain = [*_baseline(case, model), *precision, "--runs", "1", "--batch", str(case.batch)]
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "benchmarks.steady", *plain], capture_output=True)
        floor = time.perf_counter() - began
        flags = [*precision, *(BATCH_32 if case.batch else [])]
        _, seconds, findings = fix(model, title, [*flags, "--time-limit", limit])
        timings.write_text(json.dumps([seconds, floor]))
        print(f"{title}, {seconds:.0f} s, floor {floor:.0f} s: {what_it_did(findings)}", flush=True)
    written = model.with_name(f"{title}.fixed.onnx")
    findings = json.loads(model.with_name(f"{title}.json").read_text())
    return written if written.exists() else None, *json.loads(timings.read_text()), findings


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the networks' names")
    parser.add_argument("--time-limit", default="900", help="for each `fix`")
    parser.add_argument("--no-check", action="store_true", help="leave that to a later call")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    cases = [case for case in CASES if re.search(arguments.only, case.name)]
    with ThreadPoolExecutor(len(cases)) as exports, ThreadPoolExecutor(arguments.jobs) as pool:
        models = {case: exports.submit(exported, case.name, arguments.folder) for case in cases}
        wanted = sorted(
            ((n, case) for case in cases for n in range(case.tries)), key=lambda t: t[0]
        )
        tries = [
            (case, pool.submit(_try, case, n, models[case], arguments.time_limit))
            for n, case in wanted
        ]
    if arguments.no_check:
        return

    jobs, digests = {}, {}
    for case in cases:
        written = (tried.result()[0] for each, tried in tries if each is case)
        distinct = {_digest(path): path for path in written if path}  # Each is checked once.
        digests[case] = list(distinct)
        plain, sample = _baseline(case, models[case].result())
        jobs[case] = functools.partial(
            steady.measure, plain, sample, [*distinct.values()], fp16=case.fp16, batch=case.batch
        )
    seen = steady.side_by_side(jobs)

    print("| Network | Before | Seconds | Times the floor | After | Latency | Change |")
    for case, tried in sorted(tries, key=lambda pair: cases.index(pair[0])):
        (written, seconds, floor, findings), (before, *changed) = tried.result(), seen[case]
        cells = [case.name, _runs(before), f"{seconds:.0f}", f"{seconds / floor:.1f}"]
        if written:
            after = changed[digests[case].index(_digest(written))]
            cost = after["latency"] / before["latency"] - 1
            cells += [_runs(after), f"{after['latency']:.3f} ms, {cost:+.1%}"]
        else:
            cells += ["no model", ""]
        print("| " + " | ".join([*cells, what_it_did(findings)]) + " |")


def _runs(seen):
    counts = f"{seen['results']} results and {seen['changes']} changes in {seen['runs']} runs"
    return f"{counts}, error {seen['error']:.1e}"


if __name__ == "__main__":
    main()
