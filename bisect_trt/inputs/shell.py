"""Splits a pasted line into commands and words, as a shell would. Nothing is expanded or run."""

from __future__ import annotations

import re

# The dashes, quotes and spaces of word processors.
_TYPOGRAPHY = {0x2013: "--", 0x2014: "--", 0x201C: '"', 0x201D: '"', 0x2018: "'", 0x2019: "'"}
_TYPOGRAPHY[0xA0] = " "
# trtexec begins and ends its log with its own command line, and that is what people have to hand.
_LOG_PREFIX = re.compile(r"^\s*&&&& [^#\n]*#")
_WINDOWS = re.compile(r"\.exe\b|\b[A-Za-z]:\\\w")
_TOKEN = r"""(?P<skip>[^\S\n]+|\#.*|\n(?=\s*(?:-|\#|$)))
    |(?P<redirect>\d*[<>]&(?:\d+|-)|(?P<to_file>(?:&|\d*)>[>&|]?|\d*<))
    |(?P<end>[;&|\n]+)
    |(?P<word>(?:{piece})+)"""
# Before a letter a backslash is kept, since it is far more often a Windows path's than an escape.
_PIECES = {
    False: r"""'[^']*'|"(?:\\.|[^"\\])*"|\\[^\w.]|[^\s'";&|<>]""",
    True: r"""'[^']*'|"[^"]*"|[^\s'";&|<>]""",
}


def commands_in(line: str) -> list[list[str]]:
    """Without comments and redirections. Raises ValueError for a quote that is never closed."""
    line = _LOG_PREFIX.sub("", line.translate(_TYPOGRAPHY))
    line = re.sub(r"[\\^`][^\S\n]*\n", " ", line)  # The line breaks of sh, cmd and PowerShell.
    windows = bool(_WINDOWS.search(line))
    piece = _PIECES[windows]
    token = re.compile(_TOKEN.format(piece=piece), re.VERBOSE)
    commands: list[list[str]] = [[]]
    position, is_target = 0, False
    while position < len(line):
        if (found := token.match(line, position)) is None:
            raise ValueError("a quote is never closed")
        position = found.end()
        if found["end"]:
            commands.append([])
        elif found["word"] and not is_target:
            pieces = re.findall(piece, found["word"])
            commands[-1].append("".join(_unquoted(each, windows) for each in pieces))
        if not found["skip"]:
            is_target = bool(found["to_file"])
    return [words for words in commands if words]


def _unquoted(piece: str, windows: bool) -> str:
    if piece[0] == '"' and not windows:
        return re.sub(r'\\([$`"\\])', r"\1", piece[1:-1])
    return piece[1:-1] if piece[0] in "'\"" else piece[-1]
