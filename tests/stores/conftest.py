import os

import pytest

from tests.files import servers


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """No settings of this machine's cloud or proxy, and a cache of the test's own."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache home"))


@pytest.fixture
def web():
    with servers.WebServer() as server:
        yield server


@pytest.fixture
def s3_like(web):
    """The options with which s3://models/name is the web server's /models/name."""
    pytest.importorskip("obstore")
    return servers.s3_options(web.server_port, **servers.RETRIES)


@pytest.fixture
def cpu(make_runtime):
    return make_runtime("cpu")
