"""A row's process ends with the sweep, by means that work on Windows too."""

import subprocess
import sys

import pytest

from bisect_trt.sweep.job import _TETHERED

COMMAND = """
import os, signal, sys, time
def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("asked to end"))
    print(os.path.samestat(os.fstat(0), os.stat(os.devnull)), flush=True)
    while True:
        time.sleep(0.01)
"""
AS_ON_WINDOWS = "import os, sys; sys.platform = 'win32'; os.kill = lambda *_: os._exit(15)\n"


@pytest.mark.parametrize("prelude", ["", AS_ON_WINDOWS], ids=["here", "windows"])
def test_no_thread_reads_standard_input_and_the_command_can_tidy_up(tmp_path, prelude):
    (package := tmp_path / "bisect_trt/cli").mkdir(parents=True)
    (package / "main.py").write_text(COMMAND)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    line = [sys.executable, "-I", "-S", "-c", prelude + _TETHERED, tmp_path]
    with subprocess.Popen(line, text=True, **pipes) as process:
        assert process.stdout.readline() == "True\n"
        assert process.communicate(timeout=60)[1] == "asked to end\n"
