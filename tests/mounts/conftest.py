import pytest


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The path at which each rank sees its own mount. In pytest's process it stays empty."""
    return tmp_path_factory.mktemp("shared")
