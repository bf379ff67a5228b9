import pytest

from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
