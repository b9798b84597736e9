"""The snippets in the docs run."""

import re

import pytest
from helpers import REPOSITORY

import shardkeep as sk


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/from-dcp.md", "docs/exports.md"]
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.S)), {})
    assert sk.read("checkpoint")


def test_the_reference_has_every_name():
    reference = "".join(
        (REPOSITORY / "docs" / n).read_text() for n in ("python-api.md", "python.md")
    )
    options = (
        sk._options.LoadOptions.__annotations__ | sk._options.BackgroundOptions.__annotations__
    )
    names = {*sk.__all__, *options} - {"__version__", "LoadRules"}
    assert {name for name in names if not re.search(rf"[`.]{name}\b", reference)} == set()
