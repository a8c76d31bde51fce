import os

import pytest

import aiotensor as at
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


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The options of a real S3 server."""
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield servers.s3_options(port)


@pytest.fixture
def cpu():
    with at.Runtime("cpu") as rt:
        yield rt


@pytest.fixture(params=["http", "s3"])
def store(request, web, tmp_path):
    return Store(
        web, tmp_path / "data", request.getfixturevalue("s3_like") if request.param == "s3" else None
    )


@pytest.fixture
def bucket(web, tmp_path, s3_like):
    return Store(web, tmp_path / "data", s3_like)


class Store:
    """A folder, whose files `upload` puts on the web server, under `url`."""

    def __init__(self, web, folder, s3_options):
        self.web, self.folder = web, folder
        self.url = "s3://models" if s3_options else f"{web.url}/models"
        self.options = {"storage_options": s3_options or servers.RETRIES}
        folder.mkdir()

    def upload(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        self.web.files = {f"/models/{path.relative_to(self.folder)}": path.read_bytes() for path in paths}

    def sent(self):
        """The bytes that the server has sent since this was last asked."""
        total, self.web.sent, self.web.requests = sum(self.web.sent), [], []
        return total
