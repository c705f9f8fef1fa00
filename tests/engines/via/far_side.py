"""The other side of `--via`: a bare interpreter, hidden folders, and an sshd on loopback."""

import contextlib
import getpass
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import textwrap
import time
import venv
from pathlib import Path

from bisect_trt.engines.host import PACKAGE, polygraphy_folder
from tests.support import FIXTURES

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
# `nvidia` holds CUDA's libraries, where they come from a wheel.
TENSORRT_RTX = ("tensorrt_rtx", "tensorrt_rtx_bindings", "tensorrt_rtx_libs", "nvidia")


def bare_python(folder, *packages):
    """A new virtual environment with links to NumPy and these packages of ours, and no more."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for spec in filter(None, map(importlib.util.find_spec, ("numpy", *packages))):
        home = Path(next(iter(spec.submodule_search_locations)))
        for source in filter(Path.exists, (home, home.with_suffix(".libs"))):
            (site / source.name).symlink_to(source)
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nunset PYTHONPATH\nexec "{folder}/bin/python" "$@"\n')
    script.chmod(0o755)
    return script


def bare_onnxruntime(folder, before_session):
    """Likewise with ONNX Runtime. A worker runs `before_session`, with `model`, at each build."""
    python = bare_python(folder, "onnxruntime")
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "hook.pth").write_text("import sys; 'launch' in sys.argv[0] and __import__('hook')")
    (site / "hook.py").write_text(
        "import os, time, onnxruntime as ort\nreal, built = ort.InferenceSession, []\n"
        "def session(model, *arguments, **named):\n"
        "    built.append(None)\n"
        f"{textwrap.indent(textwrap.dedent(before_session), '    ')}\n"
        "    return real(model, *arguments, **named)\n"
        "ort.InferenceSession = session\n"
    )
    return python


def hiding(far, *near):
    """A command under which our code and the `near` folders are empty, and TMPDIR is private.

    None if this machine allows no mount namespace.
    """
    (private := far / "private").mkdir(exist_ok=True)
    hidden = (private, PACKAGE, FIXTURES, polygraphy_folder(), *near)
    mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(path))}\n" for path in hidden)
    (script := far / "hide").write_text(f'set -e\ncd /\n{mounts}TMPDIR="{private}" exec "$@"\n')
    command = ["unshare", "--mount" if os.geteuid() == 0 else "-rm", "sh", str(script)]
    if shutil.which("unshare") and not subprocess.run([*command, "true"]).returncode:
        return shlex.join(command)
    return None


@contextlib.contextmanager
def ssh_server(folder):
    """Gives the command that reaches it. Its keys, home and TMPDIR are all in `folder`."""
    for name in ("host", "user"):
        subprocess.check_call(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name])
    for name in ("home", "tmp"):
        (folder / name).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile {folder}/pid\n"
        f"AuthorizedKeysFile {folder}/user.pub\nAuthenticationMethods publickey\nStrictModes no\n"
        f"PermitUserRC no\nLogLevel ERROR\nSetEnv HOME={folder}/home TMPDIR={folder}/tmp\n"
    )
    (folder / "ssh_config").write_text(
        f"HostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {folder}/known\n"
        "GlobalKnownHostsFile none\nBatchMode yes\nKexAlgorithms curve25519-sha256\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Under root, sshd demands this empty folder.
    server = subprocess.Popen([SSHD, "-D", "-e", "-f", folder / "sshd_config"])
    try:
        assert eventually(lambda: (folder / "pid").exists() or server.poll() is not None)
        assert server.poll() is None
        yield f"ssh -F {folder}/ssh_config board"
    finally:
        server.terminate()
        server.wait()


def eventually(holds):
    due = time.monotonic() + 60
    while not holds() and time.monotonic() < due:
        time.sleep(0.02)
    return holds()


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False
