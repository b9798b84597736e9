"""The run in tests/frozen/format-1 has every kind of entry, and must load in every release.

Those files never change, and nor does what this file says is in them.
"""

import argparse
import collections
import fractions
import io
import pathlib
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, warns_on_rank_0
from format_reader import Checkpoint
from helpers import REPOSITORY
from ranks import on_ranks
from setups import mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk

FROZEN = REPOSITORY / "tests/frozen/format-1"
DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex32 bcomplex32 bits8 uint4 int4 complex64 complex128 float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"""
BITS = counting(32, dtype=torch.uint8) % 2

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def values():
    return [
        *(None, True, -(2**63), 2**70, -0.0, "é\0", b"\xff\0", (), [], {}, [{25: (1,), "25": 2}]),
        *({(1, 2): 3}, collections.OrderedDict(b=1, a=2), collections.Counter({5: 1})),
        *(collections.defaultdict(list, a=[1]), collections.deque([1], 4), {1}, frozenset({2})),
        *(1 - 2j, range(1, 9, 2), bytearray(b"ab"), pathlib.Path("a"), pathlib.PurePath("/b")),
        *(torch.Size([2]), torch.bfloat16, torch.device("cuda", 3), fractions.Fraction(1, 3)),
        *(argparse.Namespace(a=1), types.SimpleNamespace(b=2)),
        *(np.arange(4, dtype=">i2").reshape(2, 2), np.float32(1.5)),
    ]


def whole_tensors():
    return {
        "rows": counting(7, 3),
        "blocks": counting(5, 7),
        "strided": counting(8, 2),
        # Large enough for its holders to share the writing.
        "replicated": (counting(2 << 20, dtype=torch.int32) % 251).to(torch.uint8),
        "flat": counting(2, 6),
        "fused": counting(8),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "list": [counting(1), {25: counting(2), "a.b": counting(3)}],
    }


def state_of_rank():
    """Of four. It was saved as step 7, with `max_file_size=200`."""
    rank, state = dist.get_rank(), whole_tensors()
    for key, *placements in (
        ("rows", Shard(0), Shard(0)),
        ("blocks", Shard(0), Shard(1)),
        ("replicated", Replicate(), Replicate()),
    ):
        state[key] = distribute_tensor(state[key], mesh(2, 2), placements)
    local = state["strided"].chunk(2)[rank % 2].chunk(2)[rank // 2]
    placements = [_StridedShard(0, split_factor=2), Shard(0)]
    return state | {
        "strided": DTensor.from_local(local, mesh(2, 2), placements, shape=(8, 2), stride=(2, 1)),
        "tied": state["rows"],
        "flat": sk.Sharded.flat(counting(3) + 3 * rank, (2, 6), 3 * rank),
        "fused": sk.Sharded.ranges(
            4 * counting(2) + rank, (8,), 0, [(rank, rank + 1), (rank + 4, rank + 5)]
        ),
        "differs": counting(2) + rank,
        "own": sk.PerRank({"n": rank, "t": counting(1 + rank)}),
        "keyed": sk.PerRank(rank // 2 * 10, key=rank // 2),
        "dtypes": {name: BITS.clone().view(getattr(torch, name)) for name in DTYPES.split()},
        "values": values(),
        "stream": io.BytesIO(b"abc"),
    }


def test_it_reads_whole():
    with pytest.warns(sk.CheckpointWarning, match="'differs'"):
        got = sk.read(FROZEN, allow_pickle=True, on_differing="first")
    wanted = whole_tensors() | {"tied": counting(7, 3), "differs": counting(2)}
    assert_same({key: got[key] for key in wanted}, wanted)
    assert got["tied"].data_ptr() == got["rows"].data_ptr()
    assert repr(got["values"]) == repr(values())
    assert got["stream"].getvalue() == b"abc"
    assert_same(got["own"].all, {r: {"n": r, "t": counting(1 + r)} for r in range(4)})
    assert got["keyed"].all == {0: 0, 1: 10}
    for name in DTYPES.split():
        assert got["dtypes"][name].dtype == getattr(torch, name)
        assert_same(got["dtypes"][name].view(torch.uint8), BITS)


def test_it_is_a_sound_run(tmp_path):
    assert sk.verify(FROZEN).damage == []
    (info,) = sk.list_checkpoints(FROZEN)
    assert (info.step, info.epoch, info.tag, info.metrics) == (7, 1, "frozen", {"loss": 0.5})
    assert info.pinned
    assert Checkpoint(FROZEN / info.name).world_size == 4
    sk.convert(FROZEN, tmp_path, format="hf", prefix="", parts=["rows"])
    assert (tmp_path / "vocab.txt").read_text() == "a\n"


@on_ranks(4)
def test_each_rank_gets_its_own():
    rank = dist.get_rank()
    state = {"differs": torch.zeros(2), "own": sk.PerRank({"n": -1, "t": torch.zeros(1 + rank)})}
    sk.load(state, FROZEN)
    assert_same(state["differs"], counting(2) + rank)
    assert_same(state["own"].value, {"n": rank, "t": counting(1 + rank)})


@on_ranks(3)
def test_it_loads_in_another_layout():
    wanted = {key: whole_tensors()[key] for key in ("rows", "blocks", "strided", "flat")}
    state = {key: distribute_tensor(-1 - of, mesh(3), [Shard(1)]) for key, of in wanted.items()}
    with warns_on_rank_0("'differs'"):
        sk.load(state | {"differs": torch.zeros(2)}, FROZEN, on_differing="first")
    assert_same({key: tensor.full_tensor() for key, tensor in state.items()}, wanted)


class HoldsGenerators:
    def __init__(self):
        self.generators = sk.RngState()


def test_a_pickle_may_name_the_module_of_rng_state_in_release_0_1_0(path, monkeypatch):
    kind = type(sk.RngState().value)
    with monkeypatch.context() as old:
        old.setattr(kind, "__module__", "shardkeep._objects")
        old.setitem(
            sys.modules, "shardkeep._objects", types.SimpleNamespace(DefaultGenerators=kind)
        )
        sk.save({"held": HoldsGenerators()}, path, allow_pickle=True)
    assert any(b"shardkeep._objects" in file.read_bytes() for file in path.iterdir())
    generators = sk.read(path, allow_pickle=True)["held"].generators
    assert type(generators.value) is kind
    assert vars(generators.value) == {}, "that release pickled no attribute"
    sk.save({"rng": generators}, path, overwrite=True)
