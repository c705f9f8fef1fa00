"""Spare workers save time, and change nothing else."""

from tests.support import ON_ORT, patched_python


def test_spare_workers_give_the_same_finding_in_the_same_builds(run_fixture, tmp_path):
    log = tmp_path / "builders"
    python = patched_python(tmp_path / "py", f"open({str(log)!r}, 'a').write(f'{{os.getpid()}} ')")
    alone = run_fixture("sign_flip", *ON_ORT, "--no-journal", "--workers", 1)
    helped = run_fixture("sign_flip", *ON_ORT, "--no-journal", "--workers", 3, "--python", python)
    assert len(set(log.read_text().split())) > 1
    assert helped.json["findings"] == alone.json["findings"]
    assert helped.json["cost"]["builds"] == alone.json["cost"]["builds"]
