"""Runs the command, and notes in a file each step and each call to a worker as it happens.

python -m benchmarks.timeline FILE run model.onnx ...
"""

import json
import sys
import time
from collections import Counter, defaultdict


def describe(call, arguments):
    if call != "evaluate":
        return call
    question = arguments["question"]
    kind = "narrow" if question["narrow"] else f"{question['rounded_runs']} rounded runs"
    return f"reference, {len(arguments['nodes'])} nodes, {len(arguments['outputs'])} out, {kind}"


def record_into(file):
    from bisect_trt.diagnose.record import Record
    from bisect_trt.engines.process import Worker

    began, call, step = time.monotonic(), Worker.call, Record.step

    def note(what, start):
        times = round(start - began, 2), round(time.monotonic() - began, 2)
        print(json.dumps([*times, what]), file=file, flush=True)

    def timed_call(worker, name, deadline, **arguments):
        start = time.monotonic()
        reply = call(worker, name, deadline, **arguments)
        note(describe(name, arguments), start)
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
        steps = [what for start, _, what in events if what.startswith("step ") and start <= now]
        busy = {what.split(",")[0] for start, end, what in events if start <= now < end}
        doer = next((each for each in ("build", "run", "reference") if each in busy), "other")
        stages[steps[-1].removeprefix("step ") if steps else "load"][doer] += 1 / 20
    for name, spent in stages.items():
        shares = ", ".join(f"{doer} {time:.1f}" for doer, time in spent.most_common())
        yield f"{name}: {spent.total():.1f} s ({shares})"


if __name__ == "__main__":
    from bisect_trt.cli.main import main

    with open(sys.argv.pop(1), "w") as timeline:
        record_into(timeline)
        sys.exit(main())
