import pytest


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    """No test unpacks into the user's own cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache home"))
    return tmp_path / "cache home"


@pytest.fixture
def cpu(make_runtime):
    return make_runtime("cpu")
