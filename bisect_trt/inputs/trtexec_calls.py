"""Finds the trtexec command for one model in pasted text: a line, a script or a log.

No reader knows every way to wrap a command. So the flags are also counted in the bare text, and one
that no command accounts for stops the run.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from bisect_trt.errors import InputError
from bisect_trt.inputs.shell import Command, commands_in, plain_text
from bisect_trt.inputs.trtexec_flags import (
    CHANGE_RESULTS,
    HARMLESS,
    KNOWN,
    SWITCHES,
    TrtexecFlag,
    mentioned_in,
)

_PROGRAM = re.compile(r"(?!-)(?:[^=]*[^\w=])?(?:trtexec|tensorrt_rtx)(?:\.exe)?", re.IGNORECASE)
_FLAG = re.compile(r"(-+)([A-Za-z]\w*)(?:=(.*)|[.,)]*)", re.DOTALL | re.ASCII)
_STANDS_FOR_MORE = re.compile(r"[$`%<{*]|\.\.\.|…")
# The variables that TensorRT or the libraries under it read. Any other is the user's own.
_VARIABLE = re.compile(
    r"(?:.*[:=])?((?:LD_PRELOAD|NVIDIA_TF32|CUDA_VISIBLE|CUBLAS|CUDNN|__LUNOWUD)\w*)=(.*)"
)
# This does what --noTF32 does, so a mention that is not read stops the run, as a flag's does.
_TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"
# trtexec's log begins with its command. Its later messages only advise, as of adding --noTF32.
_LOG_MESSAGE = re.compile(r"(?m)\[[\d/]+-[\d:]+\] \[[IWEV]\] (?!.*trtexec\S*\s+-).*$")


@dataclass
class Call:
    """One run of trtexec."""

    flags: list[TrtexecFlag] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # Its other words, as a report may name them.

    def value(self, name: str) -> str:
        return next((flag.value for flag in self.flags if flag.name == name), "")

    @property
    def settings(self) -> list[TrtexecFlag]:
        return [flag for flag in self.flags if flag.name not in HARMLESS]

    @property
    def model(self) -> tuple[str, ...]:
        """The parts of the path that it builds. Empty if the text does not spell the name out."""
        found = re.match(r".*?\.onnx(?![\w./\\-])", self.value("onnx"), re.IGNORECASE)
        parts = PureWindowsPath(found[0]).parts if found else ()  # Reads both kinds of separator.
        return () if parts and _STANDS_FOR_MORE.search(parts[-1]) else parts


def call_for(text: str, model: Path) -> Call:
    if "&&&& RUNNING" in text:
        text = _LOG_MESSAGE.sub("", text)
    try:
        commands = commands_in(text)
    except ValueError as error:
        raise InputError(
            f"Cannot read the --trtexec line: {error}.", "Check its quotes."
        ) from error
    calls = _calls_in(commands)
    call = _as_one(_about(model, calls))
    _check_none_is_lost(text, calls, call)
    _check_variable_is_read(text, commands)
    if text.strip() and not calls:
        raise InputError(
            "The --trtexec line holds no trtexec command.",
            "Give the command itself, in quotes, and not the name of a script.",
        )
    return call


def _calls_in(commands: Sequence[Command]) -> list[Call]:
    """The program's name may be left out, or be a variable, if the text has it nowhere."""
    for starts_of in (_after_the_program, _at_the_first_flag, _after_a_bare_program):
        calls: list[Call] = []
        earlier: list[Command] = []  # These may set variables for every later call.
        for command in commands:
            words, starts = command.words, starts_of(command.words)
            if not starts:
                earlier.append(command)
                continue
            live = (each for each in earlier if command.commented or not each.commented)
            before = [word for each in live for word in each.words] + words[: starts[0]]
            ends = [start - 1 for start in starts[1:]] + [len(words)]
            for start, end in zip(starts, ends, strict=True):
                calls.append(_read(words[start:end], before))
        if calls:
            return calls
    return []


def _after_the_program(words: Sequence[str]) -> list[int]:
    """A folder or a container may be called trtexec too, but no flag of trtexec's follows that."""
    programs = [place for place, word in enumerate(words) if _PROGRAM.fullmatch(word)]
    starts = []
    for place, end in zip(programs, [*programs[1:], len(words)], strict=False):
        own = " ".join(words[place + 1 : end])
        if mentioned_in(own) or own.startswith(("$", "%")):
            starts.append(place + 1)
    return starts


def _at_the_first_flag(words: Sequence[str]) -> list[int]:
    if not words[0].startswith("--") and not mentioned_in(" ".join(words)):
        return []
    return [place for place, word in enumerate(words) if _flag(word)][:1]


def _after_a_bare_program(words: Sequence[str]) -> list[int]:
    return [place + 1 for place, word in enumerate(words) if _PROGRAM.fullmatch(word)][-1:]


def _flag(word: str) -> TrtexecFlag | None:
    found = _FLAG.fullmatch(word)
    if found is None or (found[1] == "-" and found[2] not in KNOWN):
        return None
    return TrtexecFlag(found[2], _tidied(found[3] or ""))


def _tidied(value: str) -> str:
    return re.sub(r",\s+", ",", value.strip())


def _read(words: Sequence[str], before: Iterable[str]) -> Call:
    assignments = filter(None, map(_VARIABLE.fullmatch, before))
    call = Call(variables={found[1]: found[2] for found in assignments})
    for word in words:
        last = call.flags[-1] if call.flags else None
        if flag := _flag(word):
            call.flags.append(flag)
        elif last and _goes_on(last, word):
            call.flags[-1] = TrtexecFlag(last.name, _tidied(f"{last.value} {word}"))
        elif re.fullmatch(r"\$\{?[\w@*]+\}?|%\w+%", word):
            call.unread.append(word)
        else:  # It may be a key, so a report gives only its place.
            call.unread.append(f"the words after {f'--{last.name}' if last else 'trtexec'}")
    call.unread = list(dict.fromkeys(call.unread))
    return call


def _goes_on(flag: TrtexecFlag, word: str) -> bool:
    """Whether the word is the flag's value, or the rest of a list or of an unquoted path."""
    if flag.name in SWITCHES or word.startswith("-") or _STANDS_FOR_MORE.match(word):
        return False
    if not flag.value or (flag.value.endswith(",") and ":" in word):
        return True
    return flag.name in HARMLESS and bool(re.search(r"[\w)][./\\]\w", word))


def _about(model: Path, calls: Sequence[Call]) -> list[Call]:
    """Leaves out the calls that are plainly about another model."""
    ours = Path(os.path.abspath(model)).parts
    built = {call.model for call in calls} - {()}
    shared = {path: _shared_ending(path, ours) for path in built}
    best = max(shared.values(), default=0)
    others = {path for path in built if shared[path] < min(best, len(path))}
    builds = [call for call in calls if call.model not in others]
    theirs = {call.value("saveEngine") for call in calls if call.model in others}
    theirs -= {call.value("saveEngine") for call in builds} | {""}
    return [call for call in builds if call.value("loadEngine") not in theirs]


def _shared_ending(one: Sequence[str], other: Sequence[str]) -> int:
    count = 0
    while count < min(len(one), len(other)) and one[-1 - count] == other[-1 - count]:
        count += 1
    return count


def _as_one(calls: Sequence[Call]) -> Call:
    """A log repeats its command, and a second command may run the engine that the first built."""
    runs = [call for call in calls if call.value("loadEngine") and not call.value("onnx")]
    builds = [call for call in calls if call not in runs]
    for first, *others in filter(None, (builds, runs)):
        for other in others:
            if differing := set(first.settings) ^ set(other.settings):
                raise InputError(
                    "The --trtexec line has several commands that may be this model's, and they "
                    f"differ in {_names(flag.name for flag in differing)}.",
                    "Give --trtexec only the command that builds this model's engine.",
                )
    merged = Call()
    for call in (*builds[:1], *runs[:1]):
        merged.flags += [flag for flag in call.flags if flag not in merged.flags]
    for call in calls:
        merged.variables.update(call.variables)
        merged.unread += [word for word in call.unread if word not in merged.unread]
    return merged


def _check_none_is_lost(text: str, calls: Sequence[Call], ours: Call) -> None:
    lost = Counter(name for name in mentioned_in(plain_text(text)) if name in CHANGE_RESULTS)
    lost -= Counter(flag.name for call in calls for flag in call.flags)
    honoured = {flag.name for flag in ours.flags} & SWITCHES
    if names := lost.keys() - honoured:
        raise InputError(
            f"The --trtexec line has {_names(names)} in a comment, or somewhere else that is not "
            "plainly part of a trtexec command.",
            "Move what your build uses into the command, and take the rest out.",
        )


def _check_variable_is_read(text: str, commands: Sequence[Command]) -> None:
    settings = [_VARIABLE.fullmatch(word) for command in commands for word in command.words]
    read = sum(1 for setting in settings if setting and setting[1] == _TF32_VARIABLE)
    if text.count(_TF32_VARIABLE) > read:
        raise InputError(
            f"The --trtexec line has {_TF32_VARIABLE} in a form that is not read.",
            f"If your build sets it, write {_TF32_VARIABLE}=0 before trtexec. Or else take it out.",
        )


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"--{name}" for name in sorted(set(names)))
