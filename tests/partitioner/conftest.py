import os

import pytest


@pytest.fixture(autouse=True)
def select_both_executors(monkeypatch):
    """Test both executors: users get the native one by default, and the segment executor as the fallback."""
    monkeypatch.setenv("TEST_EXECUTORS", os.environ.get("TEST_EXECUTORS", "native segments"))


@pytest.fixture(autouse=True, scope="module")
def end_rank_processes():
    """Override the root fixture, so that all modules in this directory reuse the same worker processes."""
