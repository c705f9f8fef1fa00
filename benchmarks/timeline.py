"""Runs the command, and notes in a file each step and each call to a worker as it happens.

Each line has the start, the end, the worker's CPU time and what it was. Linux only.

python -m benchmarks.timeline FILE run model.onnx ...
"""

import json
import os
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

BEGAN = time.monotonic()  # The package is imported later, so that its time counts.
DOERS = ("build", "run", "reference")


def describe(call, arguments):
    if call != "evaluate":
        return call
    question = arguments["question"]
    kind = "narrow" if question["narrow"] else f"{question['rounded_runs']} rounded runs"
    return f"reference, {len(arguments['nodes'])} nodes, {len(arguments['outputs'])} out, {kind}"


def cpu_seconds(worker):
    if not worker.alive:
        return 0.0
    fields = Path(f"/proc/{worker._process._process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def record_into(file):
    from bisect_trt.diagnose.record import Record
    from bisect_trt.engines.process import Worker

    call, step = Worker.call, Record.step

    def note(what, start, cpu=0.0):
        times = [round(each, 2) for each in (start - BEGAN, time.monotonic() - BEGAN, cpu)]
        print(json.dumps([*times, what]), file=file, flush=True)

    def timed_call(worker, name, deadline, **arguments):
        start, before = time.monotonic(), cpu_seconds(worker)
        reply = call(worker, name, deadline, **arguments)
        note(describe(name, arguments), start, max(cpu_seconds(worker) - before, 0))
        return reply

    def noted_step(record, name):
        note(f"step {name}", time.monotonic())
        step(record, name)

    Worker.call, Record.step = timed_call, noted_step


def by_stage(path, seconds):
    """Lines that give each step's time, and what was waited for in it.

    Time in which the engine and the reference both work counts for the engine.
    """
    events = [json.loads(line) for line in path.read_text().splitlines()]
    stages = defaultdict(Counter)
    for now in (tick / 20 for tick in range(int(seconds * 20))):
        steps = [what for start, *_, what in events if what.startswith("step ") and start <= now]
        busy = {what.split(",")[0] for start, end, _, what in events if start <= now < end}
        doer = next((each for each in DOERS if each in busy), "other")
        stages[steps[-1].removeprefix("step ") if steps else "load"][doer] += 1 / 20
    for name, spent in stages.items():
        shares = ", ".join(f"{doer} {time:.1f}" for doer, time in spent.most_common())
        yield f"{name}: {spent.total():.1f} s ({shares})"
    cpu, calls = Counter(), Counter()
    for _, _, used, what in events:
        cpu[what.split(",")[0]] += used
        calls[what.split(",")[0]] += 1
    used = (f"{each} {cpu[each]:.1f} s ({calls[each]} calls)" for each in DOERS)
    yield f"CPU time: {', '.join(used)}, the command itself {cpu['own']:.1f} s"


if __name__ == "__main__":
    from bisect_trt.cli.main import main

    with open(sys.argv.pop(1), "w") as timeline:
        record_into(timeline)
        status = main()
        print(json.dumps([0, 0, round(time.process_time(), 2), "own"]), file=timeline)
    sys.exit(status)
