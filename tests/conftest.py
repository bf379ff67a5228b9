import subprocess
import sys

import pytest

import models


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' rewrites out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHSHARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def corpus(pytestconfig):
    """Gives a real model's folder by name, and builds it if need be. For tests marked `full`."""

    def folder(name):
        if not models.folder(name).exists():
            # In a process of its own, so that torch and its memory stay out of the tests.
            command = [sys.executable, "-m", "models", name]
            subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
        return models.folder(name)

    return folder
