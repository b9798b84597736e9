"""Lets a test run on DCP itself as well, which shows that it asks for DCP's behaviour."""

from importlib import import_module

import pytest

STOCK, OURS = "torch.distributed.checkpoint", "shardkeep.compat"
# DCP warns of a missing process group, of its older calls, of overwriting, and of torch's own code.
QUIET = pytest.mark.filterwarnings(
    "ignore:torch.distributed is",
    "ignore:Detected an existing checkpoint",
    "ignore:The argument order",
    "ignore:TypedStorage is deprecated",
    "ignore::FutureWarning",
    "ignore:.*_fsspec_filesystem is deprecated",
)


def on_both(test):
    """Runs a test twice. Its argument `package` is the name of the package under test."""
    return QUIET(pytest.mark.parametrize("package", [STOCK, OURS], ids=["stock", "ours"])(test))


def module(package, name=None):
    return import_module(package if name is None else f"{package}.{name}")


class Holder:
    """An object whose state is the dict `held`."""

    def __init__(self, **held):
        self.held = held
        self.loads = 0

    def state_dict(self):
        return dict(self.held)

    def load_state_dict(self, state):
        self.held = state
        self.loads += 1
