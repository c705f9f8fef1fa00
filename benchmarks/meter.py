"""Runs commands, and measures their wall time and the peak memory of all their processes."""

import contextlib
import functools
import subprocess
import time
from dataclasses import dataclass

import psutil


@dataclass
class Usage:
    seconds: float = 0.0
    own_seconds: float = 0.0  # CPU time of the last command's first process.
    host_bytes: int = 0
    gpu_bytes: int = 0
    stopped: bool = False


def measure(commands, limit, log, **options):
    """One after the other, until `limit` seconds have passed in all."""
    usage, start = Usage(), time.monotonic()
    for command in commands:
        with open(log, "ab") as file:
            process = psutil.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
        while not usage.stopped and not _ended_within(process, 0.25):
            family = _sample(process, usage)
            if time.monotonic() - start > limit:
                usage.stopped = True
                for member in family:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
        if usage.stopped or (process.returncode and command is not commands[-1]):
            break
    usage.seconds = time.monotonic() - start
    return usage


def _ended_within(process, seconds):
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(seconds)
        return True
    return False


def _sample(process, usage):
    family = [process]
    with contextlib.suppress(psutil.Error):
        family += process.children(recursive=True)
        usage.own_seconds = sum(process.cpu_times()[:2])
        usage.host_bytes = max(usage.host_bytes, sum(p.memory_info().rss for p in family))
    held = _gpu_bytes_by_process(int(time.monotonic() / 2))
    usage.gpu_bytes = max(usage.gpu_bytes, sum(held.get(p.pid, 0) for p in family))
    return family


@functools.lru_cache(1)
def _gpu_bytes_by_process(tick):
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        lines = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
        return {int(line.split(",")[0]): int(line.split(",")[1]) << 20 for line in lines}
    return {}
