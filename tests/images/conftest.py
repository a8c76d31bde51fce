import pytest

import aiotensor as at


@pytest.fixture(scope="module")
def cpu():
    """For tests of pixels and of files, which no device can change."""
    with at.Runtime("cpu") as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """The index of a large shard is cached."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache home"))
