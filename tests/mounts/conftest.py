import pytest


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Where every rank has its mount. To the tests themselves it stays empty."""
    return tmp_path_factory.mktemp("shared")
