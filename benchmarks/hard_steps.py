"""Runs `fix` on detectors, loops, a voice and plugins side by side, and checks what it writes.

    python -m benchmarks.hard_steps FOLDER [CASE ...] [--plugin LIBRARY] [--no-gpu] [--seconds N]

A case is a name below, or a folder with a `model.onnx` and one `.npz`. The right and the buggy
plugin need the library that is built from `soft_clip.cpp`. `hard_check`, which uses nothing of
bisect-trt, runs the written model or chain on an input that `fix` never saw. With `--no-gpu` ONNX
Runtime runs the engines' files. Latencies are from host arrays to host arrays.
"""

import argparse
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from benchmarks import hard_check, hard_models
from benchmarks.hard_models import from_torchvision

# The slowest come first.
CASES = {
    "faster_rcnn": functools.partial(from_torchvision, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "ssdlite": functools.partial(from_torchvision, "ssdlite320_mobilenet_v3_large"),
    "buggy_plugin": functools.partial(hard_models.soft_clip, 2),
    "right_plugin": functools.partial(hard_models.soft_clip, 1),
    "missing_plugin": functools.partial(hard_models.soft_clip, 1),
    "voice": hard_models.voice,
    "efficient_nms": hard_models.efficient_nms,
    "batched_nms": hard_models.batched_nms,
    "deformable_attention": hard_models.deformable_attention,
    "yolo_nms": hard_models.yolo_nms,
    "padded_nms": hard_models.yolo_nms,
    "roi_masks": hard_models.roi_masks,
    "adaptive_roi": functools.partial(hard_models.roi_masks, 0),
    "masked_rows": hard_models.masked_rows,
    "growing_loop": hard_models.growing_loop,
    "counted_loop": functools.partial(hard_models.growing_loop, ends_early=False),
    "sequence_loop": hard_models.sequence_loop,
    "large_top_k": hard_models.large_top_k,
}
_FOR_THE_CHECK = 20  # Seconds that `fix` leaves of the limit.


def load(case):
    if case in CASES:
        return CASES[case]()
    sample = dict(np.load(next(Path(case).glob("*.npz"))))

    def near(seed):
        rng = np.random.default_rng(seed)
        floats = {name: x for name, x in sample.items() if x.dtype.kind == "f" and seed}
        return sample | {
            n: np.float32(x * rng.uniform(0.9, 1.1, x.shape)) for n, x in floats.items()
        }

    return onnx.load(Path(case, "model.onnx")), near


def fix(case, folder, arguments):
    flags = ["--split", "--workers", "1", "--journal", folder / "journal"]
    flags += ["--time-limit", max(arguments.until - time.time() - _FOR_THE_CHECK, 5)]
    if arguments.no_gpu:
        flags.append("--allow-unverified")
    if case == "padded_nms":
        flags += ["--pad-nms", 100]
    if case.endswith("_plugin") and case in CASES:
        (folder / "soft_clip.txt").write_text(hard_models.SOFT_CLIP)
        flags += ["--definitions", folder / "soft_clip.txt"]
        if arguments.plugin and case != "missing_plugin":
            flags += ["--candidate", "onnxruntime", "--plugins", arguments.plugin]
    command = [sys.executable, "-m", "bisect_trt", "fix", folder / "model.onnx", *flags]
    command += ["--input", folder / "input.npz", "--json", folder / "findings.json"]
    with (folder / "report.txt").open("w") as report:
        words = [*map(str, command), "-o", str(folder / "fixed.onnx")]
        subprocess.run(words, stdout=report, stderr=report)
    return json.loads((folder / "findings.json").read_text())


def run_case(case, folder, arguments):
    model, inputs = load(case)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "input.npz", **inputs(0))
    found = fix(case, folder, arguments)
    made = found.get("fix") or {}
    print(f"run: {found['verdict']}. {found['summary']}")
    print(
        f"fix: {made.get('status')}, in {found['cost']['seconds']:.0f} s.", *made.get("changes", ())
    )
    for tried in made.get("attempts", ())[-3:] if not made.get("path") else ():
        print(f"tried: {tried['remedy']}: {tried['result']}"[:300])
    if not made.get("path"):
        print(made.get("summary"), *found["warnings"])
        return
    if not arguments.no_gpu:
        print(*(f"unknown: {each}\n" for each in made["unchecked"]), end="", flush=True)

    errors, feeds = hard_check.Errors(), inputs(1)
    original, written = (
        hard_check.original(model),
        hard_check.written(made, not arguments.no_gpu, errors),
    )
    expected, actual = original(feeds), written(feeds)
    counts = [value.item() for name, value in actual.items() if name not in expected]
    said = []
    for name, right in expected.items():
        value = actual[name][: counts[0]] if counts else actual[name]
        said.append(f"{name} {hard_check.distance(value, right):.1e}")
        if hard_check.distance(value, right) > hard_check.TOLERANCE and right.ndim > 1:
            said[-1] += f" ({hard_check.share_found(value, right):.0%} of its rows are there)"
    print(f"check: {', '.join(said)}; engines alone: {', '.join(f'{e:.1e}' for e in errors)}")
    errors.wanted = False
    share = sum(stage["share"] for stage in made["stages"] if stage["on_engine"])
    ours, alone = (hard_check.milliseconds(run, feeds) for run in (written, original))
    print(f"{share or 1:.1%} on TensorRT, {ours:.2f} ms; ONNX Runtime on the CPU, {alone:.2f} ms")


def in_a_process(case, arguments):
    """In a group of its own, so that the limit ends all that it has started."""
    name = case if case in CASES else f"given_{Path(case).name}"
    if time.time() > arguments.until:
        print(f"== {name}: not started", flush=True)
        return
    (folder := arguments.folder / name).mkdir(parents=True)
    command = [sys.executable, "-u", "-m", __spec__.name, str(folder), case]
    command += ["--until", str(arguments.until), *(["--no-gpu"] if arguments.no_gpu else [])]
    command += ["--plugin", str(arguments.plugin)] if arguments.plugin else []
    with (folder / "check.txt").open("w") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            child.wait(arguments.until - time.time())
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            print("out of time", file=log)
    print(f"== {name}\n{(folder / 'check.txt').read_text()[-1000:].strip()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--plugin", type=Path)
    parser.add_argument("--no-gpu", action="store_true")
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)) * 3 // 4 or 1)
    parser.add_argument("--until", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.until:
        run_case(arguments.cases[0], arguments.folder, arguments)
        return
    arguments.until = time.time() + arguments.seconds
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(functools.partial(in_a_process, arguments=arguments), arguments.cases))


if __name__ == "__main__":
    main()
