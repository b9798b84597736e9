"""The zoo's fixtures, and the counts of its outcomes in pytest's summary."""

import os
from collections import defaultdict

import pytest

# These come before the import of `ranks`, so that no process of a job is without them.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TORCHDYNAMO_DISABLE"] = "1"

from tests.python.conftest import jobs, path  # noqa: F401

# By heading and outcome, each case's name and the reason for its outcome.
_counted = defaultdict(lambda: defaultdict(list))


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: the cases that CI runs")
    # The packages' own warnings. Any other, Shardkeep's among them, is still an error.
    for rule in ("ignore:::torchao", "ignore:.*set_vital", "ignore:.*torch.jit.script"):
        config.addinivalue_line("filterwarnings", rule)


@pytest.fixture
def count(request):
    """`count("Optimizers, 4 ranks to 3", "matched")` adds the test's case to the summary."""

    def add(heading, outcome, reason=""):
        case = request.node.name.partition("[")[2].removesuffix("]") or request.node.name
        _counted[heading][outcome].append((case, reason))

    return add


def pytest_terminal_summary(terminalreporter):
    """With -v, the summary also names every case that did not simply match."""
    if _counted:
        terminalreporter.section("outcomes")
    for heading, outcomes in sorted(_counted.items()):
        ranked = sorted(outcomes.items(), key=lambda item: (item[0] != "matched", item[0]))
        totals = ", ".join(f"{len(cases)} {outcome}" for outcome, cases in ranked)
        terminalreporter.line(f"{heading}: {totals}")
        for outcome, cases in ranked:
            if terminalreporter.verbosity > 0 and outcome != "matched":
                for case, reason in cases:
                    terminalreporter.line(f"  {outcome}: {case}: {reason}"[:200])
