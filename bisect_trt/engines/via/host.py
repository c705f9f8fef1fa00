"""The machine behind `--via`, which shares no files with us and has nothing of ours installed."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bisect_trt.engines.host import (
    HERE,
    LAUNCHER,
    PACKAGE,
    Host,
    Process,
    Request,
    Result,
    polygraphy_folder,
)
from bisect_trt.engines.keys import digest_of, file_digest
from bisect_trt.engines.via.files import Files
from bisect_trt.engines.via.link import Link
from bisect_trt.engines.worker.child import ProcessListener

# The keys of a request, or of its `config`, that name files which the worker only reads.
_READ = ("engine_file",)
_READ_IN_CONFIG = ("plugins", "timing_cache")


@contextlib.contextmanager
def reach(
    via: str,
    pythons: Sequence[str] = (),
    check: Callable[[], None] = lambda: None,
    folder: Path | None = None,
) -> Iterator[Host]:
    """This machine if `via` is empty. The command runs in `folder`, once the host is first used."""
    with contextlib.ExitStack() as stack:
        python = pythons[0] if pythons else "python3"
        yield RemoteHost(via, python, check, folder, stack) if via else HERE


class RemoteHost:
    """Sends a worker our code, Polygraphy and each request's files, and fetches its results."""

    def __init__(
        self,
        via: str,
        python: str,
        check: Callable[[], None],
        folder: Path | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self.python = python
        self._via = via
        self._check = check
        self._connect = lambda: stack.enter_context(contextlib.closing(Link(via, python, folder)))
        self._numbers = itertools.count()
        self._lent: set[str] = set()

    def title(self, python: str) -> str:
        return f"{python} behind --via"

    def platform(self) -> str:
        return self._installation["platform"]

    def gpu(self) -> dict[str, str]:
        return dict(self._link.call("gpu"))

    def identity(self, python: str, variables: Sequence[str]) -> tuple[object, ...]:
        return self._via, python, self.platform(), self._link.call("variables", names=variables)

    def start(
        self, command: Sequence[str], listener: ProcessListener, scratch: str = ""
    ) -> Process:
        number = self._link.listen(listener)
        if error := self._link.call("start", process=number, command=command, scratch=scratch):
            raise OSError(*error)
        return _RemoteProcess(self._link, number)

    def start_worker(
        self, python: str, adapter: str, scratch: str, listener: ProcessListener
    ) -> Process:
        code = self._path("code")
        command = [python, "-B", f"{code}/{PACKAGE.name}/{LAUNCHER}", code, adapter]
        return self.start(command, listener, scratch)

    def scratch(self, ours: Path) -> str:
        return self._path("scratch")

    def lend(self, path: Path) -> str:
        """A file keeps its name, which a library's loader may look at."""
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        folder = self._path(digest_of([(file.name, file_digest(file)) for file in files]))
        if folder not in self._lent:
            for file in files:
                self._files.send(file, f"{folder}/{file.name}")
            self._lent.add(folder)
        return folder if path.is_dir() else f"{folder}/{path.name}"

    def exchange(self, request: Request, ask: Callable[[Request], Result]) -> Result:
        theirs, own = dict(request), self._path(f"call-{next(self._numbers)}")
        temporary = [own]
        try:
            if "model" in request:
                temporary.append(self._send_build(theirs))
            if "feeds" in request:
                theirs.update(feeds=self._send_tensors(request["feeds"], f"{own}/feeds"))
                theirs.update(out=f"{own}/out")
            result = ask(theirs)
            if result is not None and request.get("timing_cache"):
                self._fetch_timing_cache(theirs["timing_cache"], Path(request["timing_cache"]))
            manifests = [value for value in (result or {}).values() if _is_manifest(value)]
            for number, manifest in enumerate(manifests):
                ours = f"{request['out']}.{number}"
                self._files.fetch(manifest["path"], Path(ours))
                manifest["path"] = ours
            return result
        finally:
            self._link.post("remove", paths=temporary)

    @functools.cached_property
    def _link(self) -> Link:
        return self._connect()

    @functools.cached_property
    def _installation(self) -> dict[str, str]:
        return dict(self._link.call("install", payload=_code()))

    @functools.cached_property
    def _files(self) -> Files:
        return Files(self._link, self._check)

    def _path(self, name: str) -> str:
        return f"{self._installation['folder']}/{name}"

    def _send_build(self, request: dict[str, Any]) -> str:
        """Copies its files over, and returns the model's path there, to be removed afterwards."""
        model, weights = Path(request["model"]), request["weights_folder"]
        folder = self._path(digest_of(weights))
        request.update(weights_folder=folder, model=f"{folder}/bisect-trt-{next(self._numbers)}")
        self._files.send_model(model, request["model"], Path(weights))
        request.update(self._lend_named(request, _READ))
        config = request["config"]
        request["config"] = {**config, **self._lend_named(config, _READ_IN_CONFIG)}
        request["save_plan"] = ""  # An engine holds the weights, which would cross at every build.
        if ours := request["timing_cache"]:
            request["timing_cache"] = cache = self._path(f"scratch/{digest_of(ours)}.timing")
            if cache not in self._lent and os.path.exists(ours):
                self._files.send(Path(ours), cache)
            self._lent.add(cache)
        return str(request["model"])

    def _lend_named(self, table: Request, keys: Sequence[str]) -> dict[str, Any]:
        def lent(named: str | Sequence[str]) -> object:
            return self.lend(Path(named)) if isinstance(named, str) else list(map(lent, named))

        return {key: lent(table[key]) for key in keys if table[key]}

    def _send_tensors(self, manifest: Request, target: str) -> dict[str, Any]:
        """Takes the file over, as a worker here would."""
        entries = [entry for entry in manifest["tensors"].values() if "offset" in entry]
        parts = [range(entry["offset"], entry["offset"] + entry["size"]) for entry in entries]
        self._files.send(Path(manifest["path"]), target, parts)
        os.remove(manifest["path"])
        return {**manifest, "path": target}

    def _fetch_timing_cache(self, theirs: str, ours: Path) -> None:
        """The journal keeps it, so that a run which resumes picks the same tactics."""
        draft = ours.with_suffix(f".{os.getpid()}_{next(self._numbers)}.part")
        with contextlib.suppress(OSError):  # A journal that cannot be written costs only time.
            ours.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._files.fetch(theirs, draft):
                draft.replace(ours)


class _RemoteProcess:
    def __init__(self, link: Link, number: int) -> None:
        self._link = link
        self._number = number

    def write(self, line: bytes) -> None:
        self._link.call("write", process=self._number, payload=line)

    def catch_up(self) -> None:
        self._link.call("echo")

    def stop(self) -> None:
        self._link.post("stop", process=self._number)


def _is_manifest(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("tensors"), dict) and "path" in value


def _code() -> bytes:
    """The worker and Polygraphy as a ZIP file."""
    engines, polygraphy = PACKAGE / "engines", polygraphy_folder()
    ours = [engines / "__init__.py", *(engines / "worker").rglob("*.py")]
    theirs = list(polygraphy.rglob("*.py"))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for home, files in ((PACKAGE.parent, ours), (polygraphy.parent, theirs)):
            for file in files:
                archive.writestr(file.relative_to(home).as_posix(), file.read_bytes())
    return packed.getvalue()
