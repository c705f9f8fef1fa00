import tempfile
from pathlib import Path

import pytest

from tests.engines.via.far_side import SSHD, ssh_server


@pytest.fixture(scope="module")
def far():
    """The other side's folder, outside pytest's own so that all of those can be hidden from it."""
    with tempfile.TemporaryDirectory(prefix="far-") as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def ssh(far):
    if SSHD is None:
        pytest.skip("OpenSSH's server is not installed")
    with ssh_server(far) as command:
        yield command
