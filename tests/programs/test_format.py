"""A reader written from docs/format.md gets back what the library saved."""

import shutil

import numpy as np
import pytest
from format_reader import Checkpoint, FormatError, Tensor, read
from helpers import JOB, counting, flip, mpirun, pieces, shardkeep


def of(*values):
    return Tensor.of(np.array(values, np.float32))


def own(rank):
    return {"a": of(rank, rank + 0.5), "b": of(rank, rank + 0.5), "n": rank}


# What Zoo() in job.cc saves.
ZOO = {
    "rows": counting(6, 3),
    "tied": counting(6, 3),
    "blocks": counting(5, 7),
    "strided": counting(10, 2),
    "shuffled": counting(2, 9),
    "hybrid": counting(1100, 1024),
    "flat": counting(2, 5),
    "fused": counting(8),
    "scalar": Tensor.of(np.array(7, np.int64)),
    "empty": Tensor("bfloat16", (0, 3), b""),
    "mask": Tensor("bool", (3,), b"\1\0\1"),
    "differs": of(0),
    "list": [of(1), (2, of(3))],
    "values": {
        25: "number",
        "25": "text",
        "a.b": None,
        "big": -123456789012345678901234,
        "bytes": b"\0\xff",
        "nested": [{"x": 1.5}, (True,), {}],
    },
    "cursor": [(rank, 10 * rank) for rank in range(4)],
    "own": [(rank // 2, own(rank)) for rank in range(4)],
    "stage": {"\x1b[31mlast": of(3)},
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    path = tmp_path_factory.mktemp("format") / "zoo"
    mpirun(4, JOB, "zoo", path)
    return path


def check_zoo(state):
    assert state == ZOO
    # Equality alone ignores the order of keys, and takes True for 1.
    assert repr(state) == repr(ZOO)
    assert state["tied"] is state["rows"]
    assert all(subtree["a"] is subtree["b"] for _, subtree in state["own"])


def writers(checkpoint, key):
    return sorted(rank for rank, _ in pieces(checkpoint, key))


def test_every_kind_of_entry_and_layout(zoo):
    checkpoint = Checkpoint(zoo)
    assert checkpoint.world_size == 4
    check_zoo(checkpoint.state())
    assert sorted(path.name for path in zoo.iterdir()) == [*checkpoint.names, "index.pb"]


def test_ranks_with_several_files(tmp_path):
    mpirun(4, JOB, "zoo", tmp_path, 200)
    assert len(list(tmp_path.glob("*-00000-*.shard"))) > 2
    check_zoo(read(tmp_path))


def test_replicas_share_the_writing(zoo):
    assert writers(Checkpoint(zoo), "hybrid") == [0, 1, 2, 3]


def test_each_rank_has_its_copy_of_what_differs(zoo):
    checkpoint = Checkpoint(zoo)
    assert [checkpoint.state(rank)["differs"] for rank in range(4)] == [of(r) for r in range(4)]


@pytest.mark.parametrize("world_size", [1, 3, 4, 6])
def test_converted(zoo, tmp_path, world_size):
    command = "convert", zoo, tmp_path, "--world-size", world_size
    if world_size != 4:
        assert "'differs'" in shardkeep(*command, status=2).stderr
        command += "--on-differing", "first"
    shardkeep(*command)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.world_size == world_size
    check_zoo(checkpoint.state())
    assert writers(checkpoint, "hybrid") == list(range(world_size))
    assert len(writers(checkpoint, "mask")) == 1
    assert checkpoint.state(rank=2)["differs"] == of(2 if world_size == 4 else 0)


def test_a_copy_with_stray_files_is_a_checkpoint(zoo, tmp_path):
    copy = shutil.copytree(zoo, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "notes.txt").write_text("not called for")
    (copy / "0000000000000000-00000-0.shard").write_text("nor is this")
    check_zoo(read(copy))
    assert "identical" in shardkeep("diff", zoo, copy).stdout


@pytest.mark.parametrize(
    ("file", "offset", "fault"),
    [
        ("index.pb", 20, "the index's checksum"),
        ("*-00001-0.shard", 0, "a block's checksum"),
        ("*-00001-0.shard", -120, "a page's checksum"),
        ("*-00001-0.shard", -20, "the footer's checksum"),
        ("*-00001-0.shard", -1, "the last letters"),
    ],
)
def test_both_readers_notice_damage(zoo, tmp_path, file, offset, fault):
    copy = shutil.copytree(zoo, tmp_path / "copy")
    flip(next(copy.glob(file)), offset)
    with pytest.raises(FormatError, match=fault):
        read(copy)
    shardkeep("verify", copy, status=1)
