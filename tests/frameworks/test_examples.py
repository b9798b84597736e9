"""Each framework's page shows the import of its example, and commands that work."""

import re

import pytest
from helpers import REPOSITORY, snippets
from manual import type_in


@pytest.mark.parametrize(
    "name", ["transformers", "accelerate", "lightning", "fabric", "torchtitan", "megatron"]
)
def test_the_example_goes_on_with_more_ranks(tmp_path, name):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    page = f"docs/{name}.md"
    for line in re.findall(r"^\+(from .*)", "".join(snippets(page, "diff")), re.M):
        assert line in (REPOSITORY / f"examples/frameworks/with_{name}.py").read_text()
    first, second = "".join(snippets(page, "sh")).splitlines()
    assert "going on from step 0" in type_in(tmp_path, first)
    assert "going on from step 10" in type_in(tmp_path, second)
