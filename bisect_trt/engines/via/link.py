"""Starts the agent through the user's command, and calls it until the link ends.

The command may hold a key, and our messages end up in saved files, so none of them quotes it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import re
import subprocess
import threading
from collections.abc import Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import IO, Any

from bisect_trt.core.options import split_words
from bisect_trt.engines.host import PACKAGE
from bisect_trt.engines.worker.child import ProcessListener, in_background
from bisect_trt.engines.worker.frames import Frames
from bisect_trt.errors import BisectError, InconclusiveError, InputError, UnfitError, first_line

SILENCE_SECONDS = 120.0  # Long enough for a small board that is swapping.
_GREETING_SECONDS = 180  # Long enough to type a password, or to start a container.
_PARTING_SECONDS = 10  # For the agent to end its processes and remove its folder.
_LAST_WORDS_SECONDS = 1
_CALLS_IN_FLIGHT = 32  # Enough blocks to fill a fast link with a long round trip.
_OLDEST_PYTHON = (3, 8)
_AGENT = (
    "system.scratch",
    *(f"engines.worker.{name}" for name in ("child", "frames", "gpu", "agent")),
)
# ssh hands its arguments to a shell and docker does not, so only plain words mean the same to both.
# These make Python run the first line of its input, without waiting for the rest.
_READ_A_LINE = ("-B", "-i", "-c", "pass")
# Valid in any Python, so that an old one can say that it is old. It never returns to the prompt.
_FIRST_LINE = """
import os, sys
try:
    sys.path[:] = filter(None, sys.path)
    import json, traceback, types
    print("\\nbisect-trt %d %d %d" % (sys.version_info[:2] + (os.isatty(0) or os.isatty(1),)))
    sys.stdout.flush()
    line = b"start"
    while line and b"end" not in line:
        line = sys.stdin.buffer.readline()
        sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()
    silence, sources = json.loads(sys.stdin.buffer.readline())
    for name, source in sources:
        module = sys.modules[name] = types.ModuleType(name)
        module.__package__ = name.rpartition(".")[0]
        exec(compile(source, name, "exec"), vars(module))
    module.main(silence)
except Exception:
    traceback.print_exc()
finally:
    os._exit(0)
"""
_GREETING = re.compile(rb"bisect-trt (\d+) (\d+) ([01])\s*")
_PROMPT = ">>> "
# Sent there and back. A changed byte inside a frame could leave both ends waiting for its rest.
_PROBE = bytes(range(256)) + b"\r\n\nend\n"
_EXAMPLE = 'Give --via a command such as "ssh jetson".'


class Link:
    """One connection, for any number of threads. Once it has dropped, every call raises."""

    def __init__(self, via: str, python: str, folder: Path | None = None) -> None:
        self._words = _words_of(via)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._waiting: dict[int, futures.Future[Any]] = {}
        self._listeners: dict[int, ProcessListener] = {}
        self._dropped = ""
        self._last_stderr: collections.deque[str] = collections.deque(maxlen=1)
        self._process = _spawn(self._words, python, folder)
        self._stderr_reader = in_background(self._read_stderr, self._process.stderr)
        assert self._process.stdout is not None and self._process.stdin is not None
        try:
            self._greet(python, self._process.stdout, self._process.stdin)
        except BaseException:
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._end_command()
            raise
        self._frames = Frames(self._process.stdout, self._process.stdin, SILENCE_SECONDS)
        in_background(self._dispatch)

    def call(self, call: str, **arguments: Any) -> Any:
        return self.post(call, **arguments).result()

    def call_all(self, calls: Iterable[dict[str, Any]]) -> Iterator[Any]:
        """The results in order, without a round trip for each."""
        flying: collections.deque[futures.Future[Any]] = collections.deque()
        for arguments in calls:
            flying.append(self.post(**arguments))
            if len(flying) >= _CALLS_IN_FLIGHT:
                yield flying.popleft().result()
        yield from (answer.result() for answer in flying)

    def post(self, call: str, payload: bytes = b"", **arguments: Any) -> futures.Future[Any]:
        """Neither waits nor raises. The agent takes calls in order."""
        answer: futures.Future[Any] = futures.Future()
        with self._lock:
            if self._dropped:
                answer.set_exception(self._dropped_error())
                return answer
            number = next(self._numbers)
            self._waiting[number] = answer
            self._frames.send({"number": number, "call": call, **arguments}, payload)
        return answer

    def listen(self, listener: ProcessListener) -> int:
        """The number for a process that is about to be started."""
        with self._lock:
            number = next(self._numbers)
            self._listeners[number] = listener
        return number

    def close(self) -> None:
        self._frames.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LAST_WORDS_SECONDS if self._dropped else _PARTING_SECONDS)
        self._end_command()

    def _greet(self, python: str, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        greeting: futures.Future[tuple[int, ...]] = futures.Future()

        def converse() -> None:
            with contextlib.suppress(OSError, ValueError):
                outgoing.write(f"exec({_FIRST_LINE!r})\n".encode())
                outgoing.flush()
            # A login script or an image's entry point may print first.
            found = next(filter(None, map(_GREETING.fullmatch, incoming)), None)
            greeting.set_result(tuple(map(int, found.groups())) if found else ())

        in_background(converse)
        try:
            answer = greeting.result(_GREETING_SECONDS)
        except futures.TimeoutError:
            raise self._no_python(python, f"no answer came in {_GREETING_SECONDS} s") from None
        if not answer:
            raise self._no_python(python, "the command ended without an answer")
        major, minor, has_terminal = answer
        if has_terminal:
            raise InputError(
                "The --via command opens a terminal, which would change the data sent through it.",
                "Leave out its -t.",
            )
        if (major, minor) < _OLDEST_PYTHON:
            raise UnfitError(
                f"{python} behind --via is Python {major}.{minor}.",
                "Give --python the path of an interpreter there, 3.8 or later.",
            )
        self._check_bytes_pass(python, incoming, outgoing)
        sources = [
            (f"bisect_trt.{name}", (PACKAGE / f"{name.replace('.', '/')}.py").read_text("utf-8"))
            for name in _AGENT
        ]
        with contextlib.suppress(OSError):  # If the link has dropped, the first call says so.
            outgoing.write(json.dumps([SILENCE_SECONDS, sources]).encode() + b"\n")
            outgoing.flush()

    def _check_bytes_pass(self, python: str, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        echo: futures.Future[bytes] = futures.Future()

        def converse() -> None:
            heard = b""
            with contextlib.suppress(OSError, ValueError):
                outgoing.write(_PROBE)
                outgoing.flush()
                while b"end" not in heard and (line := incoming.readline()):
                    heard += line
            echo.set_result(heard)

        in_background(converse)
        try:
            heard = echo.result(SILENCE_SECONDS)
        except futures.TimeoutError:
            raise self._no_python(python, f"no answer came in {SILENCE_SECONDS:g} s") from None
        if b"end" not in heard:
            raise self._no_python(python, "the command ended without an answer")
        if heard != _PROBE:
            only_endings = heard.translate(None, b"\r\n") == _PROBE.translate(None, b"\r\n")
            raise InputError(
                f"The --via command changes the {'line endings' if only_endings else 'bytes'} of "
                "what is sent through it.",
                "Take out of it whatever treats the stream as text, such as a pipe in PowerShell.",
            )

    def _dispatch(self) -> None:
        try:
            while True:
                self._deliver(*self._frames.receive())
        except Exception as error:  # Whatever ends this thread, no caller may be left waiting.
            cause = self._with_stderr(str(error))
        with self._lock:
            self._dropped = cause
        self._frames.close()
        for answer in self._waiting.values():
            answer.set_exception(self._dropped_error())
        for listener in list(self._listeners.values()):
            listener.ended(0, "a dropped link")

    def _deliver(self, header: dict[str, Any], payload: bytes) -> None:
        if header.get("event") == "ended":
            self._listeners[header["process"]].ended(*header["how"])
        elif "event" in header:
            listener = self._listeners[header["process"]]
            if header["event"] == "replied":
                listener.replied(payload)
            else:
                listener.printed(payload)
        elif "error" in header:
            self._waiting.pop(header["number"]).set_exception(
                InconclusiveError(
                    f"The scratch folder behind --via cannot be used: {header['error']}.",
                    "Free some space there, or add `env TMPDIR=FOLDER` to the command.",
                )
            )
        else:
            self._waiting.pop(header["number"]).set_result(header.get("result", payload))

    def _dropped_error(self) -> BisectError:
        return InconclusiveError(
            f"The link through --via dropped: {self._dropped}.",
            "Run the same command again, and it will reuse the builds so far.",
        )

    def _no_python(self, python: str, cause: str) -> BisectError:
        return UnfitError(
            f"Cannot start {python} through --via: {self._with_stderr(cause)}.",
            "The command must pass standard input and output, as `docker exec -i` does, "
            "and --python must name an interpreter on the other side.",
        )

    def _with_stderr(self, cause: str) -> str:
        self._stderr_reader.join(_LAST_WORDS_SECONDS)
        if not self._last_stderr:
            return cause
        return f"{cause} ({first_line(_without_arguments(self._last_stderr[0], self._words))})"

    def _read_stderr(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if text := line.decode(errors="replace").replace(_PROMPT, "").strip():
                    self._last_stderr.append(text)

    def _end_command(self) -> None:
        # Not SIGKILL at first, which a command such as sudo could not pass on.
        for end in (self._process.terminate, self._process.kill):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                end()
                self._process.wait(_LAST_WORDS_SECONDS)


def _words_of(via: str) -> list[str]:
    try:
        words = split_words(via)
    except ValueError as error:
        raise InputError(f"--via cannot be read: {str(error).lower()}.", _EXAMPLE) from error
    if not words:
        raise InputError("--via cannot be read: it is blank.", _EXAMPLE)
    if re.match(r"\w+=", words[0]):
        raise InputError("--via begins with a variable, and no shell runs it.", "Put `env` first.")
    return words


def _spawn(words: list[str], python: str, folder: Path | None) -> subprocess.Popen[bytes]:
    """The command keeps our terminal, on which ssh or sudo may ask for a password."""
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    try:
        return subprocess.Popen([*words, python, *_READ_A_LINE], cwd=folder, **pipes)
    except OSError as error:
        program = words[0].split(" ")[0]  # The whole command may have been quoted as one word.
        raise InputError(f"Cannot start {program}: {error.strerror}.", _EXAMPLE) from error


def _without_arguments(said: str, words: list[str]) -> str:
    """A command that fails often repeats its arguments, or parts of them."""
    parts = {part for word in words[1:] for part in re.split(r"[\s=@:'\"]+", word)}
    parts |= {word[2:] for word in words[1:] if re.match(r"-\w", word)}  # As in -pPASSWORD.
    for part in sorted(parts - {""}, key=len, reverse=True):
        said = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", "...", said)
    return said
