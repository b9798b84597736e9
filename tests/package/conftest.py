"""The package as a user gets it. `./dev test package` alone runs these tests, which download
several versions of torch and build Shardkeep several times."""

import shutil

import pytest


@pytest.fixture
def folder(tmp_path):
    """A folder that is removed after the test, since an environment with torch takes gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)
