"""Writes to a path that the user named: through links, to devices and pipes, or as a whole file."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bisect_trt.errors import InputError

STDOUT, STDERR = 1, 2


def behind_links(path: Path) -> Path:
    """The file that a link names, whether or not it exists."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def is_stream(path: Path) -> bool:
    """What cannot be replaced or read back: a device, a pipe, or a file that we were given open."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    return _descriptor(path) is not None or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def leads_to(path: Path, descriptor: int) -> bool:
    try:
        found = path.stat()  # Windows numbers no pipe or device, so there all would match.
        return bool(found.st_ino) and os.path.samestat(found, os.fstat(descriptor))
    except OSError:
        return False


def write_whole(path: Path, content: bytes) -> None:
    """A file's reader sees the old one or the new one, never half of one."""
    if is_stream(path):
        for printed in filter(None, (sys.stdout, sys.stderr)):
            printed.flush()
        held = _descriptor(path)  # Opening it anew would lose its place, as after `>>`.
        with open(path if held is None else os.dup(held), "wb") as stream:
            stream.write(content)
        return
    path = behind_links(path)
    draft = path.with_name(f".bisect-trt-{secrets.token_hex(8)}.part")
    try:
        draft.write_bytes(content)
        with contextlib.suppress(OSError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Removes a file that we wrote, and leaves any link to it."""
    if not is_stream(path):
        behind_links(path).unlink(missing_ok=True)


def holds_something(path: Path) -> bool:
    """Whether writing there would replace anything."""
    return not is_stream(path) and path.exists() and (path.is_dir() or path.stat().st_size > 0)


def check_writable(path: Path, flag: str) -> None:
    """By trying, since root passes every test of permissions. Opening a pipe would end it."""
    with refusing(path, flag):
        if not is_stream(path):
            tempfile.TemporaryFile(dir=behind_links(path).parent).close()
        elif _descriptor(path) is None and (path.is_socket() or not os.access(path, os.W_OK)):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextlib.contextmanager
def refusing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {path}: {error.strerror}.", f"Give {flag} another place."
        ) from error


def _descriptor(path: Path) -> int | None:
    """The one of ours that the path stands for, as /dev/fd/3 does, or a file after `>`."""
    for standard in (STDOUT, STDERR):
        if leads_to(path, standard):
            return standard
    while os.path.realpath(path.parent) != os.path.realpath("/dev/fd"):
        if not path.is_symlink():
            return None
        path = path.parent / os.readlink(path)
    return int(path.name) if path.name.isdecimal() else None
