"""Starts a process on the machine where this code runs, and passes on all that it says."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from typing import IO, Any, Callable, Protocol, Sequence

_LAST_WORDS_SECONDS = 2  # Longer only if a process that the engine started still holds its output.
_DYING_SECONDS = 30  # A process that is stuck in the GPU's driver outlives even SIGKILL.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"  # A large tensor is then allocated in a third of the time.


class ProcessListener(Protocol):
    """Hears a process line by line, from other threads. `ended` comes last."""

    def replied(self, line: bytes) -> None: ...

    def printed(self, line: bytes) -> None: ...

    def ended(self, status: int, cause: str) -> None: ...


class Child:
    """A process in a group of its own, so that it ends together with whatever it started.

    A worker has a `scratch` folder, and replies on a pipe whose number is its last argument. Any
    other process gets no input, and replies on its standard output.
    """

    def __init__(
        self, command: Sequence[str], listener: ProcessListener, scratch: str = ""
    ) -> None:
        ours, theirs = os.pipe()
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        options = _own_group()
        if scratch:
            command = [*command, str(_inherit(theirs, options))]
            options.update(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            environment.update(temporary_files_in(scratch))
            tunables = _HUGE_PAGES, environment.get("GLIBC_TUNABLES")  # The last one counts.
            environment["GLIBC_TUNABLES"] = ":".join(filter(None, tunables))
        else:
            options.update(stdin=subprocess.DEVNULL, stdout=theirs, stderr=subprocess.PIPE)
        try:
            self._process = subprocess.Popen(command, env=environment, **options)
        except OSError:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        readers = [
            in_background(_pass_on, os.fdopen(ours, "rb"), listener.replied),
            in_background(_pass_on, self._process.stdout or self._process.stderr, listener.printed),
        ]
        self._watcher = in_background(self._watch, readers, listener)

    def write(self, line: bytes) -> None:
        """Returns at once, even if the process hangs. The next line must wait for a reply."""
        in_background(self._write, line)

    def catch_up(self) -> None:
        """Nothing lies between this process and its listener."""

    def stop(self) -> None:
        if self._watcher.is_alive():  # Later, its number may be another process's.
            self._kill()
        self._watcher.join(_DYING_SECONDS)

    def _write(self, line: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # The listener hears of its death.
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def _kill(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)

    def _watch(self, readers: list[threading.Thread], listener: ProcessListener) -> None:
        status = self._process.wait()
        self._kill()
        for reader in readers:
            reader.join(_LAST_WORDS_SECONDS)
        try:
            cause = signal.Signals(-status).name
        except ValueError:
            cause = f"exit status {status}"
        listener.ended(status, cause)
        if self._process.stdin is not None:
            with contextlib.suppress(OSError):
                self._process.stdin.close()


def temporary_files_in(folder: str) -> dict[str, str]:
    """The environment variables for that. Engines leave such files behind, above all if killed."""
    return dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder)


def in_background(action: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=action, args=arguments, daemon=True)
    thread.start()
    return thread


def _pass_on(pipe: IO[bytes], hear: Callable[[bytes], None]) -> None:
    with pipe:
        for line in pipe:
            hear(line)


def _own_group() -> dict[str, Any]:
    """This also keeps Ctrl-C for the parent to handle."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def _inherit(descriptor: int, options: dict[str, Any]) -> int:
    """Adds the options that hand the child one pipe, and returns its number there."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.get_osfhandle(descriptor)
        os.set_handle_inheritable(handle, True)
        options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        return handle
    options["pass_fds"] = [descriptor]
    return descriptor
