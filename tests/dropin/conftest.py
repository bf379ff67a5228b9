import os
from pathlib import Path

import pytest


@pytest.fixture
def cache():
    return Path(os.environ["GRAPHSHARD_CACHE"], "rewrites")
