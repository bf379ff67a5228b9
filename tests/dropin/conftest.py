import pytest


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """The folder that holds the rewrites of this module's Sessions."""
    root = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHSHARD_CACHE", str(root))
        yield root / "rewrites"
