"""Finds the tests of ONNX's node suite that TensorRT-RTX misses, and runs `fix` on each.

    python -m benchmarks.suite_repair [PATTERN] [--no-gpu] [--jobs N] [--time-limit SECONDS]

The misses are found, and each written model is checked against the suite's expected outputs, by
`plain_suite`, which uses nothing of bisect-trt. With `--no-gpu` only parse and build misses are
found; a written model must then build on TensorRT and give the expected outputs on ONNX Runtime.
"""

import argparse
import collections
import multiprocessing
import os
import queue
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import onnx

from benchmarks import plain_suite
from bisect_trt.core.options import Request
from bisect_trt.errors import BisectError
from bisect_trt.fix.repair import repair
from tests.warm import warm_workers

REPAIRED = "repaired"
_BUILD_TIMEOUT, _TIME_LIMIT = 20, 150  # Seconds, with room to fix a hang.


def fix(test, run, plain, on_gpu):
    """What became of one miss, and the details."""
    with tempfile.TemporaryDirectory() as name:
        model, inputs, fixed = (Path(name, n) for n in ("model.onnx", "inputs.npz", "fixed.onnx"))
        model.write_bytes(test.model)
        np.savez(inputs, **test.feeds)
        request = Request(model, [str(inputs)] * bool(test.feeds), time_limit=_TIME_LIMIT)
        try:
            found = run(request, lambda *given: repair(fixed, *given, allow_unverified=not on_gpu))
        except BisectError as error:
            return "not repaired", str(error)
        except Exception:
            return "TRACEBACK", traceback.format_exc()[-900:]
        if not found.fix.path:
            lines = [f"{found.summary} {found.fix.summary}"]
            lines += [f"{f.kind}, {f.cause}: {f.message!r:.300}" for f in found.findings]
            lines += [f"{attempt.result}: {attempt.remedy}" for attempt in found.fix.attempts]
            return "not repaired", "\n    ".join(lines)
        written, changes = fixed.read_bytes(), "; ".join(found.fix.changes)
    if found.fix.flags:
        return "not repaired", f"only by other build flags: {changes}"
    said = [plain(written, test), *([] if on_gpu else [plain_suite.on_onnxruntime(written, test)])]
    if not set(said) <= set(plain_suite.GOOD):
        return "FALSE FIX", f"{' and '.join(said)} after: {changes}"
    if not plain_suite.is_valid(onnx.load_from_string(written)):
        return "INVALID ONNX", changes
    return REPAIRED, changes


def lane(tests, results, on_gpu):
    """One plain TensorRT and one pair of workers serve every test that this process takes."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    plain = plain_suite.PlainTensorRT(on_gpu)
    try:
        with warm_workers("tensorrt-rtx", _BUILD_TIMEOUT) as run:
            for test in iter(tests.get, None):
                miss, start = plain(test.model, test), time.monotonic()
                became = ("", "") if miss in plain_suite.GOOD else fix(test, run, plain, on_gpu)
                results.put((test.name, test.operator, miss, *became, time.monotonic() - start))
    finally:
        plain.close()


def summarise(rows, total, on_gpu):
    misses = [row for row in rows if row[3]]
    repaired = sum(row[3] == REPAIRED for row in misses)
    print(f"\nonnx {onnx.__version__}, {'on the GPU' if on_gpu else 'with no GPU'}")
    print(f"{len(rows)} of {total} tests done; {len(misses)} missed:", end=" ")
    print(dict(collections.Counter(row[2].partition(" (")[0] for row in misses)))
    print(f"{repaired} repaired without a split ({repaired / max(len(misses), 1):.1%})")
    for result in sorted({row[3] for row in misses} - {REPAIRED}):
        operators = collections.Counter(row[1] for row in misses if row[3] == result)
        print(f"{result}: " + ", ".join(f"{op} {n}" for op, n in operators.most_common()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--no-gpu", action="store_true")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--time-limit", type=float, default=float("inf"), metavar="SECONDS")
    arguments, start = parser.parse_args(), time.monotonic()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if arguments.no_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    context = multiprocessing.get_context("spawn")
    waiting, results = context.Queue(), context.Queue()
    waiting.cancel_join_thread()
    given = (waiting, results, not arguments.no_gpu)
    lanes = [context.Process(target=lane, args=given) for _ in range(arguments.jobs)]
    for each in lanes:
        each.start()  # They load TensorRT while the suite is generated.
    rows, tests = [], []
    try:
        tests = list(plain_suite.tests(arguments.pattern))
        random.Random(0).shuffle(tests)  # So that a run which is cut short is a fair sample.
        for test in (*tests, *[None] * len(lanes)):
            waiting.put(test)
        while len(rows) < len(tests) and time.monotonic() - start < arguments.time_limit:
            try:
                rows.append(results.get(timeout=1))
            except queue.Empty:
                if any(each.is_alive() for each in lanes):
                    continue
                break
            name, _, miss, became, details, seconds = rows[-1]
            if became:
                print(f"{became}: {name} ({miss}, {seconds:.1f} s): {details}", flush=True)
    finally:
        summarise(rows, len(tests), not arguments.no_gpu)
        print(f"{time.monotonic() - start:.0f} s with {len(lanes)} jobs", flush=True)
        for each in lanes:
            each.terminate()


if __name__ == "__main__":
    main()
