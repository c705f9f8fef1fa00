"""Splits pasted text into commands and words, much as a shell would. Nothing is expanded or run.

The text may come from a script, a log or a web page, so it differs from a shell where a shell would
lose a flag: comments and quoted commands are read too, and a flag is never a redirection's target.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

# The dashes, quotes and spaces of word processors and web pages.
_TYPOGRAPHY = {
    **dict.fromkeys((0x2013, 0x2014, 0x2015), "--"),
    **dict.fromkeys((0x2010, 0x2011, 0x2012, 0x2212, 0xFF0D), "-"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
    **dict.fromkeys((0x2018, 0x2019), "'"),
    **dict.fromkeys((0xAD, 0x200B, 0x200C, 0x200D, 0x2060, 0xFEFF), ""),
}
_DECORATION = re.compile(r"\x1b\[[\d;]*[A-Za-z]|```")  # A terminal's colours, and Markdown's fence.
_INLINE_CODE = re.compile(r"(?<!\S)`(?=\S)([^`\n]* --[^`\n]*)(?<=\S)`")
# The line breaks of sh, cmd and PowerShell, with the prompt that may follow. The second form is
# what remains of one when lines were joined.
_LINE_BREAK = re.compile(
    r"[\\^`][^\S\n]*\n(?:[^\S\n]*(?:>+|More\?)(?=\s))?|[\\^`]+[^\S\n]*(?=--[A-Za-z])|\s\\(?=\s+#)"
)
_WINDOWS = re.compile(r"\.exe\b|\b[A-Za-z]:\\\w")
_PROMPT = re.compile(r"(?m)^(?:\(\S+\) )?(?:PS [^>\n]*|[A-Za-z]:\\[^>\n]*)>|^[^\S\n]*>+")
_HOLDS_FLAGS = re.compile(r"\s--[A-Za-z]")
_PLACEHOLDER = r"<(?![\s&])(?:(?!\s-)[^<>\n])+(?<!\s)>"
_TOKEN = r"""(?P<skip>[^\S\n]+|\#(?!.*(?:=|-[A-Za-z])).*|\n(?=(?:\s|\#.*\n)*--[A-Za-z]))
    |(?P<comment>\#)
    |(?P<redirect>\d*[<>]&(?:\d+|-)|(?P<to_file>(?:&|\d*)>[>&|]?|\d*(?!{placeholder})<))
    |(?P<end>[;&|]+|\n)
    |(?P<word>(?:{piece})+)"""
# An apostrophe after a letter is prose. Before a letter a backslash is kept, since it is far more
# often a Windows path's than an escape.
_POSIX_PIECE = rf"""(?<!\w)'[^']*'|"(?:\\.|[^"\\])*"|\\[^\w.]|{_PLACEHOLDER}|[^\s;&|<>]"""
_WINDOWS_PIECE = rf"""(?<!\w)'[^']*'|"[^"]*"|{_PLACEHOLDER}|[^\s;&|<>]"""


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    commented: bool = False  # It follows a `#`, which may also be root's prompt.


def plain_text(text: str) -> str:
    """With ordinary characters, and with continued lines joined."""
    text = "\n".join(text.translate(_TYPOGRAPHY).splitlines())
    text = _INLINE_CODE.sub(r"\1;", _DECORATION.sub("", text))
    return _LINE_BREAK.sub(" ", text + "\n")


def commands_in(text: str) -> list[Command]:
    """Without redirections. Raises ValueError for a quote in a flag that is never closed."""
    windows = bool(_WINDOWS.search(text))
    text = _PROMPT.sub(_without_prompt, plain_text(text))
    piece = _WINDOWS_PIECE if windows else _POSIX_PIECE
    tokens = re.compile(_TOKEN.format(piece=piece, placeholder=_PLACEHOLDER), re.VERBOSE)
    commands, is_target = [Command()], False
    for token in tokens.finditer(text):
        if token["comment"]:
            commands.append(Command(commented=True))
        elif token["end"]:
            commands.append(Command(commented=commands[-1].commented and token["end"] != "\n"))
        elif (word := token["word"]) and (word.startswith("-") or not is_target):
            _add_word(commands, re.findall(piece, word), windows=windows)
        if not token["skip"]:
            is_target = bool(token["to_file"])
    return [command for command in commands if command.words]


def _without_prompt(prompt: re.Match[str]) -> str:
    """What looks like a prompt, but holds flags, is a command with a redirection."""
    return prompt[0] if _HOLDS_FLAGS.search(prompt[0]) else ""


def _add_word(commands: list[Command], pieces: list[str], *, windows: bool) -> None:
    """Quoted text with flags in it is a command of its own, as after `ssh host` or `sh -c`."""
    current = commands[-1]
    word = "".join(_unquoted(piece, windows=windows) for piece in pieces)
    if pieces[0] == "-":
        if '"' in pieces[:-1] or "='" in "".join(piece for piece in pieces if len(piece) == 1):
            raise ValueError("a quote is never closed")
        current.words.append(word)
    elif scripts := [piece for piece in pieces if _HOLDS_FLAGS.search(piece)]:
        inner = [
            each for script in scripts for each in commands_in(_unquoted(script, windows=windows))
        ]
        for position, command in enumerate(inner):
            if position == 0:
                current.words += command.words
            else:
                commands.append(Command(command.words, command.commented or current.commented))
        commands.append(Command(commented=current.commented))
    elif word:
        current.words.append(word)


def _unquoted(piece: str, *, windows: bool) -> str:
    if piece[0] == '"' and not windows:
        return re.sub(r'\\([$`"\\])', r"\1", piece[1:-1])
    if piece[0] in "'\"" and piece != "'":
        return piece[1:-1]
    return piece[-1] if piece[0] == "\\" else piece
