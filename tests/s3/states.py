"""The states and proxy rules that the tests in tests/s3 share."""

import torch
from checks import assert_same, counting

import shardkeep as sk

MIB = 1 << 20


def state_of(version, mebibytes=0):
    """Returns a state that shows its version. One of more than 8 MiB takes a multipart upload."""
    return {"version": version, "w": counting(mebibytes * MIB // 4 + 7) + version}


def version_at(path):
    """Returns the version of the `state_of` state at `path`, after checking that it is whole."""
    got = sk.read(path)
    assert_same(got, state_of(got["version"], got["w"].nbytes // MIB))
    return got["version"]


def small_tensors(count):
    return {f"t{i}": torch.full((16,), float(i)) for i in range(count)}


def on(operation, key, action, times=None):
    """Returns a proxy rule that calls `action` on each `operation` whose key ends in `key`.

    With `times`, the rule acts on only that many requests.
    """
    left = [times]

    def rule(exchange):
        if exchange.operation == operation and exchange.key.endswith(key) and left[0] != 0:
            left[0] = times and left[0] - 1
            rule.count += 1
            action(exchange)

    rule.count = 0
    return rule
