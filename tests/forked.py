"""Runs the command in a process of its own, forked from one that has already imported it.

The imports take a second, which is most of what a command on a tiny model costs.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from bisect_trt import thresholds

_PRELOADED = [
    "bisect_trt.bundle.write",
    "bisect_trt.cli.main",
    "bisect_trt.cli.session",
    "bisect_trt.fix.repair",
    "bisect_trt.sweep.conduct",
    "pytest",  # multiprocessing imports the main module again in each child.
]


def run_command(arguments, folder, environment):
    """As `subprocess.run`, but variables that act as Python starts, like PYTHONPATH, do not.

    The child repeats an engine's runs only for as long as this process would.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as name:
        out, err = Path(name, "out"), Path(name, "err")
        given = (arguments, folder, environment, out, err, thresholds.REPEAT_SECONDS)
        process = context.Process(target=_child, args=given)
        process.start()
        process.join()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, out.read_text(), err.read_text()
        )


def _child(arguments, folder, environment, out, err, repeat_seconds):
    for descriptor, path in ((1, out), (2, err)):
        with path.open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None  # So that TMPDIR is read again.
    thresholds.REPEAT_SECONDS = repeat_seconds
    sys.argv[1:] = arguments
    runpy.run_module("bisect_trt", run_name="__main__")
