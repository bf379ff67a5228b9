import pytest


@pytest.fixture(autouse=True)
def _seeded():
    """The same weights in every run."""
    pytest.importorskip("torch").manual_seed(0)
