"""The form of every command's `--help`."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Mapping


class Formatter(argparse.HelpFormatter):
    """Keeps paragraphs and indented examples as written, and never breaks a flag at a hyphen."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        lines = []
        for line in text.splitlines():
            is_example = line.startswith(" ")
            lines += [line] if is_example or not line else self._split_lines(line, width)
        return "\n".join(lines)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        """A flag with several spellings gets the name of its value only once."""
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        value = self._format_args(action, action.dest.upper())
        return f"{', '.join(action.option_strings)} {value}"


def epilog(examples: Mapping[str, str], exit_status: str) -> str:
    """`examples` has the arguments of each, by what it does."""
    lines = ["examples:"]
    for purpose, arguments in examples.items():
        lines += [f"  # {purpose}", f"  bisect-trt {arguments}"]
    return "\n".join([*lines, "", f"Exit status: {exit_status}"])


def add_command(
    commands: argparse._SubParsersAction,
    name: str,
    *,
    usage: str,
    summary: str,
    description: str,
    examples: Mapping[str, str],
    exit_status: str,
    allow_abbrev: bool = False,
) -> argparse.ArgumentParser:
    """`summary` is its line in the list of commands."""
    return commands.add_parser(
        name,
        usage=f"%(prog)s {usage}",
        help=summary,
        description=description,
        epilog=epilog(examples, exit_status),
        formatter_class=Formatter,
        allow_abbrev=allow_abbrev,
    )
