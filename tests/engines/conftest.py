import shlex

import pytest

from bisect_trt.cli.main import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command in this process, which saves a second for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin.
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(installed, line):
        status = main([*shlex.split(line), "--python", str(installed.python)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run
