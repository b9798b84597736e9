"""Large arrays and bytes, which a save reads where they are."""

import collections
import hashlib
import io
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from format_reader import Checkpoint
from ranks import on_ranks

import shardkeep as sk

# The least size that is read in place.
LARGE = 256 << 10
# More than two of the engine's buffers.
HUGE = (9 << 20) + 1


def pattern(size):
    return (np.arange(size) % 251).astype(np.uint8)


def mixed():
    """Large bytes in every kind of container, with small values before, between and after."""
    data = pattern(LARGE).tobytes()
    inner = {"a": data, -7: None, "": (b"", data + b"!", data[1:]), "z": 2**70}
    return [1.5, pattern(HUGE), inner, collections.deque([data, "é"]), [[data]], {}, True]


def plain(value):
    if isinstance(value, np.ndarray):
        assert value.flags.writeable
        return value.dtype, value.shape, plain(value.tobytes())
    if isinstance(value, io.BytesIO):
        return type(value), plain(value.getvalue())
    if isinstance(value, bytes | bytearray):
        return type(value), hashlib.sha256(value).hexdigest()
    if isinstance(value, dict):
        return type(value), plain(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [plain(item) for item in value]
    return type(value), value


MAKERS = {
    "array": lambda: pattern(HUGE),
    "big-endian": lambda: pattern(LARGE).astype(">f4").reshape(4, -1, 2),
    "transposed": lambda: pattern(LARGE).reshape(4, -1).T,
    "strided": lambda: pattern(2 * LARGE)[::2],
    "window": lambda: pattern(2 * LARGE)[3:-5],
    "dates": lambda: pattern(LARGE).astype("datetime64[s]"),
    "text": lambda: pattern(LARGE).astype("U3"),
    "records": lambda: pattern(5 * LARGE).view([("n", "u1"), ("x", "i4")]),
    "bytes": lambda: pattern(HUGE).tobytes(),
    "bytearray": lambda: bytearray(pattern(LARGE)),
    "BytesIO": lambda: io.BytesIO(pattern(LARGE).tobytes()),
    "OrderedDict": lambda: collections.OrderedDict(a=pattern(LARGE), b=pattern(2 * LARGE)[::2]),
    "mixed": mixed,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_large_value_comes_back(path, kind):
    value = MAKERS[kind]()
    sk.save({"first": pattern(LARGE), "v": value, "own": sk.PerRank(value)}, path)
    sk.load(loaded := {"first": None, "v": None, "own": sk.PerRank(None)}, path)
    sk.scatter(scattered := {"v": None}, {"v": value})
    gathered = sk.gather({"v": value})
    for got in loaded["v"], loaded["own"].value, sk.read(path)["v"], scattered["v"], gathered["v"]:
        assert plain(got) == plain(value)
    assert plain(loaded["first"]) == plain(pattern(LARGE))


def test_a_large_value_is_stored_as_protobuf_serialises_it(path):
    sk.save({"v": mixed()}, path)
    digest = hashlib.sha256(Checkpoint(path).record(0, 0)).hexdigest()
    assert digest == "530d879c6eea1b0b14c0511a5ad037ae69b243a3bcfcf470ef1c9bd03a30705b"


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("snapshot_memory", [None, 4 << 20])
@pytest.mark.parametrize("per_rank", [False, True])
def test_an_array_may_change_once_the_call_has_returned(path, deferred, snapshot_memory, per_rank):
    array = pattern(HUGE)
    state = {"w": torch.ones(2), "v": sk.PerRank(array) if per_rank else array}
    saving = sk.async_save(state, path, deferred=deferred, snapshot_memory=snapshot_memory)
    array[:] = 0
    saving.result()
    sk.load(state, path)
    assert plain(state["v"].value if per_rank else state["v"]) == plain(pattern(HUGE))


def test_a_save_lets_go_of_an_array(path):
    array = pattern(LARGE)
    array.flags.writeable = False
    watched = weakref.ref(array)
    sk.save({"v": array}, path)
    del array
    assert watched() is None


def test_a_large_override(path):
    sk.save({"a": 1, "b": 2}, path)
    overrides = {"a": pattern(LARGE), "b": pattern(LARGE).tobytes()}
    sk.load(state := {"a": None, "b": None}, path, overrides=overrides)
    assert plain(state) == plain(overrides)


def test_the_limits_hold_for_a_large_value(path):
    with pytest.raises(sk.ArgumentError, match=r"'v'.*at most 1 GiB"):
        sk.save({"v": [bytes(1 << 20)] * 1024}, path)
    nested = bytes(LARGE)
    for _ in range(49):
        nested = [nested]
    with pytest.raises(sk.ArgumentError, match="nested more than 48"):
        sk.save({"v": nested}, path)
    sk.save({"v": nested[0]}, path)
    assert sk.read(path)["v"] == nested[0]


@on_ranks(2)
def test_the_ranks_compare_large_values(path):
    array = pattern(LARGE).reshape(4, -1)
    if dist.get_rank() == 1:
        array = np.asfortranarray(array)
    sk.save({"v": array}, path, fail_on_differing=True)
    array[2, 5] += dist.get_rank()
    with pytest.raises(sk.ArgumentError, match="'v'"):
        sk.save({"v": array}, path, fail_on_differing=True, overwrite=True)
