"""The `bisect-trt` command. Heavy imports wait until a command runs, so `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import errno
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import bisect_trt
from bisect_trt.cli import doctor, fix, run, show, sweep
from bisect_trt.cli.help import Formatter, epilog
from bisect_trt.core.options import with_values_joined
from bisect_trt.engines.worker.heap import keep_freed
from bisect_trt.errors import BisectError, UnfitError
from bisect_trt.report.text import printable
from bisect_trt.system.own_error import own_error

_INTERRUPTED = 130
_KEPT_FOR_REUSE = 1 << 25  # Bytes. A comparison makes and frees some arrays of a few MiB.
_EXAMPLES = {
    "Find the node that goes wrong in FP16": "run model.onnx --input sample.npy --fp16",
    "Write an FP16 model that works": "fix model.onnx --input samples/ --fp16 -o safe.onnx",
    "List the flags of a command": "run --help",
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bisect-trt",
        description=bisect_trt.__doc__,
        epilog=epilog(
            _EXAMPLES,
            "0 all is well, 1 a fault was found or not fixed, 2 bad usage or input, "
            "3 nothing could be shown either way, or this machine lacks something.",
        ),
        formatter_class=Formatter,
    )
    parser.add_argument("--version", action="version", version=bisect_trt.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, fix, sweep, show, doctor):
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    # A pasted line may begin with a flag that is ours too, which argparse would take for one.
    parsed = _parse(with_values_joined(words, ["--trtexec"]))
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _interrupt)
    _allow_more_open_files()
    keep_freed(_KEPT_FOR_REUSE)
    try:
        return int(parsed.execute(parsed))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _INTERRUPTED
    except BisectError as error:
        return _report(error)
    except MemoryError:
        return _report(UnfitError("This machine ran out of memory.", "Use smaller shapes."))
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "Free some space, or point TMPDIR at a larger disk." if full else "Check that path."
        return _report(UnfitError(f"{error.filename or 'A file'}: {error.strerror}.", hint))
    except BaseException as error:  # Python would exit with 1, which says that a fault was found.
        if isinstance(error.__context__, BrokenPipeError):  # Rich makes a SystemExit of it.
            return _INTERRUPTED
        return _report(own_error(error))


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = make_parser()
    parsed, unknown = parser.parse_known_args(words)
    if unknown:
        message = f"unrecognized arguments: {printable(' '.join(unknown))}"
        if parsed.execute is sweep.execute:
            message += "\nA sweep takes the flags of `run` in quotes, as in --flags='--no-tf32'."
        parser.error(message)
    return parsed


def _allow_more_open_files() -> None:
    """Each sample's large outputs are mapped files, and the usual limit is only 1,024."""
    if sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _report(error: BisectError) -> int:
    with contextlib.suppress(OSError):
        print(f"bisect-trt: {printable(str(error))}", file=sys.stderr)
    return error.exit_status


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt
