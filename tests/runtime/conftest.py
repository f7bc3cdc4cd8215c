import socket
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def private_tmp(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("TMPDIR", directory)
        monkeypatch.setattr(tempfile, "tempdir", directory)
        yield Path(directory)


@pytest.fixture
def loopback(monkeypatch):
    """Keep the ranks of a launcher on the loopback interface."""
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.setenv("UCX_TLS", "self,sm")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
