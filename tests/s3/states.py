"""What the tests of object stores share."""

import torch
from checks import assert_same, counting

import shardkeep as sk

MIB = 1 << 20


def state_of(version, mebibytes=0):
    """More than 8 MiB take a multipart upload."""
    return {"version": version, "w": counting(mebibytes * MIB // 4 + 7) + version}


def version_at(path):
    """Which of those states is there, whole."""
    got = sk.read(path)
    assert_same(got, state_of(got["version"], got["w"].nbytes // MIB))
    return got["version"]


def small_tensors(count):
    return {f"t{i}": torch.full((16,), float(i)) for i in range(count)}


def on(operation, key, action, times=None):
    """A rule of the proxy's, for the first requests of a kind whose key ends so."""
    left = [times]

    def rule(exchange):
        if exchange.operation == operation and exchange.key.endswith(key) and left[0] != 0:
            left[0] = times and left[0] - 1
            rule.count += 1
            action(exchange)

    rule.count = 0
    return rule
