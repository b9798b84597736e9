"""Runs each libFuzzer target under AddressSanitizer and UBSan, from seeds that stock tools write.

SHARDKEEP_FUZZ_SECONDS is the time for each. The corpus, and any input that fails, stay in
build-fuzz/.
"""

import os
import pickle
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import test_torch_files
import test_xla_files
import torch
import torch.distributed.checkpoint as dcp
from checks import counting, mlp, train
from helpers import run
from ranks import Job
from sanitized import ASAN_OPTIONS, build
from setups import mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SECONDS = int(os.environ.get("SHARDKEEP_FUZZ_SECONDS", "600"))


@pytest.fixture(scope="session")
def folder():
    return build("fuzz", "address,undefined,fuzzer-no-link", "shardkeep_fuzzer")


def trees():
    model = mlp()
    train(model, optimizer := torch.optim.SGD(model.parameters(), momentum=0.9))
    return [
        {"model": model.state_dict(), "optim": optimizer.state_dict()},
        {
            "turned": counting(2, 3).T,
            "fp8": counting(2, dtype=torch.float8_e5m2),
            "l": [counting()],
        },
        *({"value": value} for value in test_torch_files.VALUES if len(pickle.dumps(value)) < 999),
    ]


def zero_states(stage):
    """The keys of DeepSpeed's two kinds of file in one dict, which the target puts in each file."""
    flat = counting(4)
    inner = {
        "state": {0: {"step": torch.tensor(1.0), "exp_avg": flat}},
        "param_groups": [{"lr": 0.1, "params": [0]}],
    }
    own = {"fp32_flat_groups": [flat], "optimizer_state_dict": inner}
    if stage < 3:
        own = {"single_partition_of_fp32_groups": [flat], "base_optimizer_state": inner}
    return {
        "module": {"w": counting(0), "buffer": flat},
        "buffer_names": ["buffer"],
        "param_shapes": [{"w": (2, 3), "b": (2,)}],
        "shared_params": {"tied": "w"},
        "frozen_param_shapes": {"f": (7,)},
        "frozen_param_fragments": {"f": flat},
        "optimizer_state_dict": own | {"partition_count": 2, "group_paddings": [0]},
    }


def save_shards(folder):
    rows = distribute_tensor(counting(5, 3), mesh(1, 2), [Replicate(), Shard(0)])
    rank = torch.distributed.get_rank()
    torch.save({"rows": rows}, folder / f"shards{rank}.pt")
    flat = sk.Sharded.flat(counting(3), (2, 3), 3 * rank)
    state = {"rows": rows, "tied": rows, "flat": flat, "l": [{"own": sk.PerRank(rank)}, counting()]}
    with sk.Checkpointer(folder / "run", quiet=True) as checkpointer:
        checkpointer.save(state, 1, metrics={"loss": 1.0})


@pytest.fixture(scope="session")
def seeds(tmp_path_factory):
    """The fuzzer's first inputs, as lists of bytes by target."""
    folder = tmp_path_factory.mktemp("seeds")
    (job := Job(2)).run(save_shards, folder)
    job.close()
    for i, tree in enumerate(trees()):
        torch.save(tree, folder / f"{i}.pt", pickle_protocol=2 + 2 * (i % 2))
        torch.save(tree, folder / f"{i}.legacy", _use_new_zipfile_serialization=False)
    xla = test_xla_files.file_of(0, "flat")
    xla["shard_metadata"]["world_size"] = 1
    torch.save(xla, folder / "xla.pt")
    for stage in 2, 3:
        torch.save(zero_states(stage), folder / f"zero{stage}.pt")
    with pytest.warns((DeprecationWarning, FutureWarning), match="deprecated"):
        torch.jit.script(mlp()).save(folder / "script.pt")
    dcp.save({"w": counting(2, 2), "l": [{"n": 1}]}, checkpoint_id=folder / "dcp")
    with zipfile.ZipFile(folder / "1.pt") as old, zipfile.ZipFile(folder / "again.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    tied = {"a": (tensor := counting(2)), "b": tensor}
    sk.export(tied, folder / "hf", assets={"config.json": "{}"})
    places = {"DCP_SHARDING_INFO": '{"a": {"saved_offsets": [0]}}'}
    safetensors.torch.save_file(
        {"a": tensor, "c": counting(0, 2).half()}, folder / "a.safetensors", places
    )

    def pickle_in(path):
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"{path.stem}/data.pkl" if path.stem != "again" else "1/data.pkl")

    def read(*patterns):
        return [Path.read_bytes(path) for pattern in patterns for path in folder.glob(pattern)]

    return {
        "pickle": [*map(pickle_in, folder.glob("*.pt")), *read("dcp/.metadata")],
        "zip": read("[01].pt", "again.pt", "[01].legacy", "script.pt"),
        "safetensors": read("**/*.safetensors"),
        "index": [index[:-9] for index in read("run/step-*/index.pb")],
    }


@pytest.mark.parametrize("target", ["pickle", "zip", "safetensors", "index"])
def test_the_parser_survives(folder, seeds, target, monkeypatch):
    (corpus := folder / target).mkdir(exist_ok=True)
    assert seeds[target]
    for i, seed in enumerate(seeds[target]):
        (corpus / f"seed-{i}").write_bytes(seed)
    monkeypatch.setenv("SHARDKEEP_FUZZ_TARGET", target)
    monkeypatch.setenv("ASAN_OPTIONS", ASAN_OPTIONS)
    limits = [f"-max_total_time={SECONDS}", "-timeout=25", "-rss_limit_mb=4096", "-max_len=8192"]
    fuzzer = folder / "bin/shardkeep_fuzzer"
    result = run(fuzzer, corpus, *limits, f"-artifact_prefix={corpus}-", timeout=SECONDS + 600)
    print(*result.stderr.splitlines()[-2:], sep="\n")
