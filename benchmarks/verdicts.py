"""How often the verdict is exact, on a simulated engine with planted faults.

python -m benchmarks.verdicts [--seeds 26] [--kind NAME ...] [--jobs N]
"""

import argparse
import math
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.grading import KINDS, trial


def table(results):
    lines = [
        "| Kind | Scenarios | Exact | Inconclusive | Wrong | Wrong and proven | Median builds "
        "| Median builds / log2 N |",
        "| --- |" + " ---: |" * 7,
    ]
    groups = {kind: [r for r in results if r.kind == kind] for kind in KINDS}
    for kind, group in {**groups, "all": results}.items():
        if group:
            grades = [result.grade for result in group]
            counts = [grades.count(g) for g in ("exact", "inconclusive", "wrong", "wrong, proven")]
            builds = statistics.median(result.builds for result in group)
            ratio = statistics.median(result.builds / math.log2(result.nodes) for result in group)
            cells = [kind.replace("_", " "), len(group), *counts, f"{builds:g}", f"{ratio:.2f}"]
            lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=26, help="scenarios of each kind")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kind", nargs="+", default=KINDS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    work = [(kind, seed) for seed in seeds for kind in arguments.kind]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(trial, *zip(*work, strict=True)))
    print(table(results))
    for result in results:
        if result.grade != "exact":
            print(result)


if __name__ == "__main__":
    main()
