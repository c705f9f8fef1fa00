import dataclasses
import errno
import os
import shutil
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import BuildConfig, Experiment, Outcome, Span, Status
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.journal import Journal
from bisect_trt.engines.oracle import Engines
from bisect_trt.engines.store import Store
from bisect_trt.graph.index import Graph
from tests.support import ON_ORT, ROOT, TamperedEngine, parse, patched_python

MODEL = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
ASKED = Experiment(frozenset({0}), ("y",), {"x": np.array([1, 2], np.float32)})


def ask(folder, experiment=ASKED, model=None, scope="engine 1", engine=None, weights=Path()):
    """In a new run. Returns the outcome, and whether it took a build."""
    budget, journal = Budget(), Journal(Store(folder, 1 << 20), lambda: scope)
    graph = Graph(model or parse(MODEL), weights)
    outcome = Engines(engine or TamperedEngine(), budget, journal).oracle(graph)(experiment)
    journal.close()
    return outcome, bool(budget.builds)


def test_a_killed_run_resumes_without_repeating_a_build(run_fixture, tmp_path):
    log = tmp_path / "builds"
    count_and_kill = f"""
        import hashlib
        built = open({str(log)!r}).read().split() if os.path.exists({str(log)!r}) else []
        open({str(log)!r}, "a").write(hashlib.md5(model + repr(named).encode()).hexdigest() + " ")
        if len(built) == 12:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
    """
    flags = (*ON_ORT, "--python", patched_python(tmp_path / "py", count_and_kill))
    with pytest.raises(AssertionError):  # Killed outright, it cannot remove its scratch folder.
        run_fixture("sign_flip", *flags)
    shutil.rmtree(tmp_path / "scratch")
    first = log.read_text().split()
    result = run_fixture("sign_flip", *flags)
    second = log.read_text().split()[len(first) :]
    assert len(first) == 13 and result.json["cost"]["recalled"] >= 12 and result.finding["proven"]
    # ONNX Runtime cannot save a session, and repeat trials need the whole model's again.
    assert set(second) & set(first) == {first[0], first[-1]}


def test_whatever_could_change_an_answer_is_in_its_key(tmp_path):
    (plugin := tmp_path / "plugin.so").write_text("1")
    with_plugin = dataclasses.replace(ASKED, config=BuildConfig(plugins=(str(plugin),)))
    changes = [
        {},
        {"scope": "engine 2"},
        {"model": parse(MODEL.replace("Neg", "Abs"))},
        {"experiment": dataclasses.replace(ASKED, feeds={"x": np.array([1, 3], np.float32)})},
        {"experiment": dataclasses.replace(ASKED, config=BuildConfig(tf32=False))},
        {"experiment": dataclasses.replace(ASKED, profiles=({"x": Span(((1,), (2,), (4,)))},))},
        {"experiment": with_plugin},
    ]
    assert [ask(tmp_path / "j", **change)[1] for change in changes * 2] == [True] * 7 + [False] * 7
    plugin.write_text("22")
    assert ask(tmp_path / "j", with_plugin)[1]


def test_external_weights_are_in_the_key(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { y = Add(x, w) }")
    weight = model.graph.initializer.add(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    engine = TamperedEngine(lambda node, build: Outcome(Status.BUILD_ERROR))
    built = []
    for content in (b"1" * 8, b"1" * 8, b"2" * 9):
        (tmp_path / "w.bin").write_bytes(content)
        built.append(ask(tmp_path / "j", model=model, engine=engine, weights=tmp_path)[1])
    assert built == [True, False, True]


@pytest.mark.parametrize(
    ("status", "message", "kept"),
    [
        (Status.TIMEOUT, "", False),
        (Status.OUT_OF_MEMORY, "", False),
        (Status.HARNESS_ERROR, "", False),
        (Status.CRASH, "died (SIGTERM)", False),
        (Status.CRASH, "died (SIGSEGV)", True),
        (Status.BUILD_ERROR, "no tactic", True),
    ],
)
def test_only_what_the_experiment_alone_decided_is_kept(tmp_path, status, message, kept):
    ask(tmp_path, engine=TamperedEngine(lambda node, build: Outcome(status, message=message)))
    assert ask(tmp_path)[0].status is (status if kept else Status.RAN)


@pytest.mark.parametrize("trial", ["build_repeat", "runs", "seconds", "timed"])
def test_a_repeat_trial_is_always_made_again(tmp_path, trial):
    repeat = dataclasses.replace(ASKED, **{trial: 0.001 if trial == "seconds" else 2})
    assert [ask(tmp_path, repeat)[1] for _ in range(2)] == [True, True]


def test_a_torn_or_damaged_entry_is_never_believed(tmp_path):
    ask(tmp_path)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    flipped = (
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)
    )
    for damaged in (b"", whole[: len(whole) // 2], whole[:-1], *flipped):
        entry.write_bytes(damaged)
        assert ask(tmp_path)[0].tensors["y"].tolist() == [-1, -2]


def test_a_full_disk_costs_only_the_entry(tmp_path, monkeypatch):
    def full(*arguments, **named):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(zipfile.ZipFile, "writestr", full)
    assert ask(tmp_path)[0].status is Status.RAN and not list(tmp_path.iterdir())


def test_a_journal_that_cannot_be_written_is_a_note(run_fixture, tmp_path):
    (tmp_path / "file").touch()
    result = run_fixture("healthy_mask", *ON_ORT, "--journal", "file/journal")
    assert result.status == 0 and "is incomplete" in result.text


def hammer(folder, seed):
    journal, rng, hits = Journal(Store(folder, 200_000), lambda: ""), np.random.default_rng(seed), 0
    for key in rng.integers(0, 30, 300):
        if found := journal.outcome(str(key)):
            assert (found.tensors["t"] == key).all()
            hits += 1
        journal.keep(str(key), Outcome(Status.RAN, {"t": np.full(1000, key)}))
    journal.close()
    return hits


def test_runs_at_once_share_it_within_its_size_and_touch_no_other_file(tmp_path):
    (tmp_path / "notes.zip").write_bytes(bytes(300_000))
    with ProcessPoolExecutor(3) as pool:
        assert all(pool.map(hammer, [tmp_path] * 3, range(3)))
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.pop("notes.zip") == 300_000 and 50_000 < sum(sizes.values()) <= 200_000


def test_every_kind_of_tensor_comes_back(tmp_path):
    tensors = {
        "bf16": np.ones((2, 1), ml_dtypes.bfloat16),
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), np.int64),
        "text": np.array(["a", "é"], object),
    }
    journal = Journal(Store(tmp_path, 1 << 20), lambda: "")
    journal.keep("key", Outcome(Status.RAN, tensors))
    for name, value in journal.outcome("key").tensors.items():
        np.testing.assert_array_equal(value, tensors[name], strict=True)


def test_a_journal_stored_by_another_release_goes_unused_and_unharmed(tmp_path):
    shutil.copytree(ROOT / "tests/stored/journal-1", tmp_path / "j")
    stored = {path: path.read_bytes() for path in (tmp_path / "j").iterdir()}
    outcome, built = ask(tmp_path / "j")
    assert outcome.tensors["y"].tolist() == [-1, -2] and built
    assert {path: path.read_bytes() for path in stored} == stored


@pytest.mark.parametrize(
    "said",
    [
        "[runner.cpp::execute::11] Cuda Runtime (an illegal memory access was encountered)",
        "CUDA error 716: misaligned address",
        "cublas failure: CUBLAS_STATUS_EXECUTION_FAILED",
    ],
)
def test_a_failure_of_cuda_is_never_kept(tmp_path, said):
    failure = Outcome(Status.BUILD_ERROR, stage="build", message=said)
    ask(tmp_path, engine=TamperedEngine(lambda node, build: failure))
    outcome, built = ask(tmp_path)
    assert outcome.status is Status.RAN and built
