"""The far end of a link. It keeps files in one scratch folder, and starts and ends processes.

It loads no engine, so it still answers when one hangs or crashes. When the link closes or falls
silent, it ends every process and removes the folder.
"""

from __future__ import annotations

import contextlib
import io
import os
import platform
import shutil
import signal
import sys
import zipfile
from pathlib import Path
from typing import Any, NoReturn

from ...system.scratch import scratch_folder
from .child import Child, temporary_files_in
from .frames import DroppedError, Frames
from .gpu import describe_gpu

_ENDING_SIGNALS = [
    getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)
]


class Relay:
    """Passes what one process says over the link."""

    def __init__(self, frames: Frames, process: int) -> None:
        self._frames = frames
        self._process = process

    def replied(self, line: bytes) -> None:
        self._frames.send({"process": self._process, "event": "replied"}, line)

    def printed(self, line: bytes) -> None:
        self._frames.send({"process": self._process, "event": "printed"}, line)

    def ended(self, status: int, cause: str) -> None:
        self._frames.send({"process": self._process, "event": "ended", "how": [status, cause]})


class Agent:
    """Each public method is a call that the near end can make."""

    def __init__(self, frames: Frames, folder: Path) -> None:
        self._frames = frames
        self._folder = folder
        self._children: dict[int, Child] = {}

    def install(self, payload: bytes) -> dict[str, str]:
        zipfile.ZipFile(io.BytesIO(payload)).extractall(self._folder / "code")
        for name in ("blocks", "scratch"):
            (self._folder / name).mkdir()
        os.environ.update(temporary_files_in(str(self._folder / "scratch")))
        system = f"{platform.system()} {platform.machine()}"
        return {"folder": os.path.realpath(self._folder), "platform": system}

    def variables(self, names: list[str]) -> list[str | None]:
        return [os.environ.get(name) for name in names]

    def gpu(self) -> dict[str, str]:
        return describe_gpu()

    def keep(self, digest: str, payload: bytes) -> None:
        (self._folder / "blocks" / digest).write_bytes(payload)

    def forget(self, digests: list[str]) -> None:
        for digest in digests:
            (self._folder / "blocks" / digest).unlink()

    def create(self, path: str, size: int) -> None:
        """Keeps what the file already holds."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.truncate(size)

    def place(self, path: str, offset: int, digest: str) -> None:
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write((self._folder / "blocks" / digest).read_bytes())

    def size(self, path: str) -> int | None:
        return os.path.getsize(path) if os.path.isfile(path) else None

    def read(self, path: str, offset: int, size: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def remove(self, paths: list[str]) -> None:
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.remove(path)

    def start(self, process: int, command: list[str], scratch: str) -> list[Any] | None:
        """The number and text of the error, if it does not start."""
        command = [os.path.expanduser(command[0]), *command[1:]]
        try:
            self._children[process] = Child(command, Relay(self._frames, process), scratch)
        except OSError as error:
            return [error.errno, error.strerror]
        return None

    def write(self, process: int, payload: bytes) -> None:
        if process in self._children:
            self._children[process].write(payload)

    def stop(self, process: int) -> None:
        if process in self._children:
            self._children.pop(process).stop()

    def echo(self) -> None:
        """Its answer comes after all that was sent before it."""

    def _serve(self) -> None:
        try:
            while True:
                self._answer(*self._frames.receive())
        except DroppedError:
            pass
        finally:
            for number in _ENDING_SIGNALS:  # One often follows the closing of the link.
                signal.signal(number, signal.SIG_IGN)
            for child in self._children.values():
                child.stop()

    def _answer(self, header: dict[str, Any], payload: bytes) -> None:
        number, call = header.pop("number"), getattr(self, header.pop("call"))
        try:
            result = call(**header, **({"payload": payload} if payload else {}))
        except OSError as error:
            self._frames.send({"number": number, "error": error.strerror or str(error)})
            return
        if isinstance(result, bytes):
            self._frames.send({"number": number}, result)
        else:
            self._frames.send({"number": number, "result": result})


def main(silence: float) -> None:
    for number in _ENDING_SIGNALS:
        signal.signal(number, _leave)
    with scratch_folder() as folder:
        Agent(Frames(sys.stdin.buffer, sys.stdout.buffer, silence), folder)._serve()


def _leave(number: int, frame: object) -> NoReturn:
    raise SystemExit
