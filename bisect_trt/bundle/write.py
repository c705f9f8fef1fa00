"""Writes one folder for each finding, and runs its script to see that it fails."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from bisect_trt.bundle import files, markdown, settings
from bisect_trt.bundle.anonymize import anonymize
from bisect_trt.bundle.reduce import reduce
from bisect_trt.bundle.reproducer import Gate, Reproducer, lift
from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.classify.conversion import ConversionLoss
from bisect_trt.diagnose.classify.export import ExportDiffers
from bisect_trt.diagnose.classify.out_of_range import OutOfRange
from bisect_trt.diagnose.classify.quantisation import QuantisationLoss
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.engines.feeds import in_engine_types
from bisect_trt.engines.host import run_to_end
from bisect_trt.errors import InputError
from bisect_trt.session.start import Session
from bisect_trt.system.destinations import behind_links, is_stream, refusing
from bisect_trt.trial import Observation, Trial

_STARTUP_SECONDS = 30.0
_OF_THE_CACHE = "The timing cache, with entries and kernels for the layers of your whole model."


def check_bundle_folder(folder: Path | None, *, anonymous: bool) -> None:
    if folder is None and anonymous:
        raise InputError("--anonymize is for a bundle.", "Add --bundle DIR.")
    if folder is None:
        return
    with refusing(folder, "--bundle"):  # By trying, since root passes every test of permissions.
        target, fresh = behind_links(folder), not folder.exists()
        if not fresh and (not folder.is_dir() or any(folder.iterdir())):
            raise _taken(folder)
        if not target.parent.exists():
            raise InputError(f"The folder {target.parent} does not exist.", "Create it first.")
        target.mkdir(exist_ok=not fresh)
        try:
            tempfile.TemporaryFile(dir=target).close()
        finally:
            if fresh:
                target.rmdir()


def check_outside(folder: Path, outputs: Mapping[str, Path]) -> None:
    """An anonymous bundle is sent as a whole, so nothing that names the user's model goes in it."""
    inside = Path(os.path.realpath(folder))
    for flag, path in outputs.items():
        places = (Path(os.path.realpath(each)) for each in (path, path.parent))
        if not is_stream(path) and any(place.is_relative_to(inside) for place in places):
            raise InputError(
                f"What {flag} writes is not anonymous, and would lie inside the bundle {folder}.",
                f"Give {flag} a place outside it, or give --bundle a folder of its own.",
            )


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and a bundle never overwrites.", "Name a new or empty folder."
    )


def write_bundles(
    folder: Path, model: WholeModel, session: Session, record: Record, *, anonymous: bool
) -> None:
    no_engine = QuantisationLoss | ConversionLoss | OutOfRange
    faults = [f for f in record.faults if f.kind != "caller" and not isinstance(f, no_engine)]
    if not faults:
        why = "no engine is at fault" if record.faults else "there is no finding"
        record.note(f"No bundle was written, as {why}.")
        return
    record.step("bundle")
    draft = session.scratch / "bundle"
    places = [Path(f"finding-{n}" if len(faults) > 1 else "") for n in range(1, len(faults) + 1)]
    results = [
        _write_one(fault, draft / place, session, record, anonymous=anonymous)
        for fault, place in zip(faults, places, strict=True)
    ]
    behind_links(folder).mkdir(exist_ok=True)
    for entry in draft.iterdir():
        if os.path.lexists(folder / entry.name):
            raise _taken(folder / entry.name)
    for entry in draft.iterdir():
        copy = shutil.copytree if entry.is_dir() else shutil.copy
        copy(entry, folder / entry.name)
    for place, (verified, remains) in zip(places, results, strict=True):
        size = sum(file.stat().st_size for file in (draft / place).iterdir())
        if verified:
            record.note(
                f"Bundle: {folder / place}, {size / 1000:,.0f} KB, verified by running its script."
            )
        else:
            record.warn(
                f"The script in {folder / place} does not show the fault in a fresh process."
            )
        if remains:
            record.note(f"What remains of yours in {folder / place}: {' '.join(remains)}")


def _write_one(
    fault: Fault, folder: Path, session: Session, record: Record, *, anonymous: bool
) -> tuple[bool, list[str]]:
    cut = fault.cut
    if cut is None and fault.kind == "model":
        cut = fault.trial.cut(fault.nodes)
    source = cut or fault.trial
    gate = Gate(fault, source, session)
    whole = _with_safe_names(lift(source, fault, anonymous=anonymous))
    # The shrunk model may fail here but not in the script's fresh process. Then it stays unshrunk.
    for reproducer in dict.fromkeys((reduce(whole, gate) if gate.can_shrink else whole, whole)):
        remains: list[str] = []
        if anonymous:
            reproducer, remains = anonymize(reproducer, gate)
            if source.experiment.keeps_cache:
                remains.append(_OF_THE_CACHE)
            if plugins := settings.plugin_names(source.experiment.config.plugins):
                remains.append(f"No plugin library: the script looks for {', '.join(plugins)}.")
        trial = gate.trial(reproducer)
        observed = trial.observe()
        expected = trial.expected.values(trial.outputs)
        if isinstance(fault, ExportDiffers):
            names = dict(zip(source.outputs, trial.outputs, strict=True))
            given = fault.differing[0].expected
            expected = {} if anonymous else {names[name]: value for name, value in given.items()}
            observed = trial.judge(Outcome(Status.RAN, expected))

        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        files.write_model(trial, folder)
        files.write_tensors(
            in_engine_types(reproducer.feeds, observed.outcome.types), expected, folder
        )
        verified, commands = _write_and_run_script(
            trial, observed, folder, session, anonymous=anonymous
        )
        environment = record.findings().environment
        text = markdown.report(
            record.finding(fault),
            trial,
            observed,
            environment,
            commands,
            remains,
            verified=verified,
            anonymous=anonymous,
        )
        (folder / "README.md").write_text(text, encoding="utf-8")
        if verified:
            break
    return verified, remains


def _with_safe_names(reproducer: Reproducer) -> Reproducer:
    """Tensor names end up in command lines and archives, where only plain ones are safe."""
    names: dict[str, str] = {}
    taken: set[str] = set()

    def safe(name: str) -> str:
        if name not in names:
            plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[-80:] or "tensor"
            names[name] = plain if plain not in taken else f"{plain}__{len(names)}"
            taken.add(names[name])
        return names[name]

    return reproducer.renamed(safe)


def _write_and_run_script(
    trial: Trial, observed: Observation, folder: Path, session: Session, *, anonymous: bool
) -> tuple[bool, dict[str, str]]:
    timeout = session.engines.budget.build_timeout + _STARTUP_SECONDS
    described = settings.script_settings(trial, observed, timeout)
    script = resources.files("bisect_trt.engines").joinpath("standalone_script.py")
    (folder / "reproduce.py").write_bytes(script.read_bytes())
    if described["by_name"]:
        applier = resources.files("bisect_trt.engines.worker").joinpath("builder_settings.py")
        (folder / applier.name).write_bytes(applier.read_bytes())
    if described["timing_cache"]:
        cache = observed.outcome.timing_cache or trial.experiment.config.timing_cache
        shutil.copyfile(cache, folder / described["timing_cache"])
    host = session.host
    there = {**described, "plugins": [host.lend(Path(path)) for path in described["plugins"]]}
    (folder / "settings.json").write_text(json.dumps(there), encoding="utf-8")
    command = [session.python or host.python, "-B", f"{host.lend(folder)}/reproduce.py"]
    if trial.engine.device:
        command.append(str(trial.engine.device))
    result = run_to_end(host, command)
    if anonymous:
        described["plugins"] = [f"./{name}" for name in settings.plugin_names(described["plugins"])]
    (folder / "settings.json").write_text(json.dumps(described), encoding="utf-8")

    if observed.outcome.status is Status.CRASH:
        verified = result.returncode not in (0, 1, 2)
    elif observed.outcome.status is Status.TIMEOUT:
        verified = "Timeout (" in result.stderr
    else:
        verified = result.returncode == 1 and "BUG: " in result.stdout
    return verified, settings.commands(described, trial)
