"""Reads the torch_dist folders that Megatron-Core writes on two CPU ranks.

Only the ranks import Megatron.
"""

import argparse
import contextlib
import io
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting
from helpers import flip
from ranks import Job

import shardkeep as sk

LAYERS = counting(3, 4, 5)
EMBEDDING = counting(6, 2, dtype=torch.bfloat16)
COMMON = {
    "iteration": 7,
    "args": argparse.Namespace(params_dtype=torch.bfloat16, betas=(0.9, 0.95), load=None),
    "optimizer": {"param_groups": [{"lr": 0.1}], "loss_scale": torch.tensor([8.0])},
    "content_metadata": {"distrib_optim_sharding_type": "fully_reshardable"},
}


def generators_of(rank):
    return {
        "random_rng_state": random.Random(rank).getstate(),
        "np_rng_state": np.random.RandomState(rank).get_state(),
        "torch_rng_state": torch.Generator().manual_seed(rank).get_state(),
    }


def save(root):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.mapping import ShardedObject
    from megatron.core.dist_checkpointing.serialization import get_default_save_sharded_strategy
    from megatron.core.dist_checkpointing.strategies.common import save_common

    rank = dist.get_rank()
    # Transformer Engine's releases have saved each of these as a layer's extra state.
    extra_states = [None, io.BytesIO(b"scales"), counting(3, dtype=torch.uint8)]

    def sharded():
        rows = EMBEDDING.chunk(2)[rank]
        state = {"embedding": ShardedTensor.from_rank_offsets("embedding", rows, (0, rank, 2))}
        for i, layer in enumerate(LAYERS):
            state[f"{i}.weight"] = ShardedTensor.from_rank_offsets(
                "layers.weight", layer.chunk(2)[rank], (0, i, 3), (1, rank, 2), prepend_axis_num=1
            )
            state[f"{i}._extra_state"] = ShardedObject(
                "layers._extra_state", extra_states[i], (3,), (i,), replica_id=rank
            )
        generators = ShardedObject("rng_state", [generators_of(rank)], (1, 2), (0, rank))
        return {"model": state, "rng_state": generators}

    for layout in "object", "file":
        (folder := root / layout / "iter_0000007").mkdir(parents=True, exist_ok=True)
        (root / layout / "latest_checkpointed_iteration.txt").write_text("7")
        if layout == "object":
            dist_checkpointing.save(sharded() | COMMON, str(folder))
            continue
        # Megatron's older releases took these steps, and its load still reads the result.
        get_default_save_sharded_strategy().save(sharded(), folder)
        save_common(COMMON, str(folder))
        shutil.copy(root / "object/iter_0000007/metadata.json", folder)
        dist.barrier()
        assert_same(dist_checkpointing.load_common_state_dict(str(folder)), COMMON)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with contextlib.closing(Job(2)) as job:
        job.run(save, root := tmp_path_factory.mktemp("megatron"))
    return root


@pytest.fixture(params=["object", "file"])
def run(runs, request):
    """A run whose common state is an object in the DCP files, or is the file common.pt."""
    return runs / request.param


def check_tree(tree):
    assert_same(tree.pop("layers.weight"), LAYERS)
    assert_same(tree.pop("embedding"), EMBEDDING)
    assert_same(tree.pop("common"), COMMON)
    assert tree.pop("layers._extra_state/shard_0_3") is None
    assert tree.pop("layers._extra_state/shard_1_3").getvalue() == b"scales"
    assert_same(tree.pop("layers._extra_state/shard_2_3"), counting(3, dtype=torch.uint8))
    for rank in range(2):
        [read], wanted = tree.pop(f"rng_state/shard_0.{rank}_1.2"), generators_of(rank)
        np.testing.assert_equal(read.pop("np_rng_state"), wanted.pop("np_rng_state"))
        assert_same(read, wanted)
    assert tree == {}


def test_everything_is_read_and_converted(run, tmp_path):
    check_tree(sk.read(run))
    sk.convert(run / "iter_0000007", tmp_path / "native")
    check_tree(sk.read(tmp_path / "native"))


def test_a_resume_takes_the_saved_iteration(run, tmp_path):
    folder = shutil.copytree(run / "iter_0000007", tmp_path / "release")
    state = {"layers.weight": torch.zeros(3, 4, 5)}
    assert sk.Checkpointer(tmp_path / "new", quiet=True).resume(state, from_run=folder).step == 7
    assert_same(state["layers.weight"], LAYERS)


def test_a_damaged_object_is_found(run, tmp_path):
    assert sk.verify(run).damage == []
    file = shutil.copytree(run / "iter_0000007", tmp_path / "copy") / "__1_0.distcp"
    state = generators_of(1)["torch_rng_state"].numpy().tobytes()
    flip(file, file.read_bytes().index(state) + 100)
    assert file.name in sk.verify(file.parent).damage[0]
