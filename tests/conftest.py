import subprocess
import sys
from unittest.mock import patch

import pytest

import models
from graphshard.autodiff.backward import DEFINITIONS, GRADIENTS
from graphshard.graph.shapes.size_rules import SIZE_RULES
from graphshard.rules.rule import RULES


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' rewrites out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHSHARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _own_rules():
    """A rule that a test registers would last for the process."""
    with patch.dict(RULES), patch.dict(SIZE_RULES), patch.dict(GRADIENTS), patch.dict(DEFINITIONS):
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
