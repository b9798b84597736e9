"""The C++ example trainer and its twin in Python take over each other's run."""

import re

import pytest
import torch
from helpers import REPOSITORY, TRAIN, mpirun, shardkeep
from torch import nn

import shardkeep as sk

TEXT = REPOSITORY / "README.md"


def twin():
    """Has the names and shapes of examples/model.h, and the parts of examples/train.cc."""

    def block():
        layers = {"attend": (64, 192), "project": (64, 64), "up": (64, 256), "down": (256, 64)}
        norms = {name: nn.LayerNorm(64) for name in ("norm1", "norm2")}
        return nn.ModuleDict(norms | {name: nn.Linear(*sizes) for name, sizes in layers.items()})

    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(256, 64),
            "positions": nn.Embedding(64, 64),
            "blocks": nn.ModuleList([block(), block()]),
            "head": nn.Linear(64, 256),
        }
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 50, 0.8),
        "loader": {"epoch": 0, "position": 0},
        "rng": sk.RngState(),
    }


def losses(ranks, run, steps):
    output = mpirun(ranks, TRAIN, run, steps, TEXT).stdout
    return {int(step): loss for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)}


@pytest.mark.mpi
def test_there_and_back(tmp_path):
    losses(3, tmp_path / "first", 4)
    with pytest.warns(sk.CheckpointWarning, match="'rng'"):
        resumed = sk.Checkpointer(tmp_path / "first").resume(state := twin())
    assert (resumed.step, state["scheduler"].last_epoch) == (4, 4)
    assert state["optimizer"].param_groups[0]["lr"] == 3e-3
    saved = sk.read(tmp_path / "first")["optimizer"]["state"]
    for name, parameter in state["model"].named_parameters():
        fields = state["optimizer"].state[parameter]
        assert fields["step"] == torch.tensor(4.0)
        assert torch.equal(fields["exp_avg_sq"], saved[name]["exp_avg_sq"])

    with sk.Checkpointer(tmp_path / "second") as run:
        run.save(state, 4)
    assert "ok" in shardkeep("verify", tmp_path / "second").stdout
    wanted = losses(1, tmp_path / "first", 8)
    assert list(wanted) == [5, 6, 7, 8]
    assert losses(1, tmp_path / "second", 8) == wanted

    state["model"]["head"](torch.ones(64)).sum().backward()
    state["optimizer"].step()
    assert state["optimizer"].state[state["model"]["head"].bias]["step"] == 5
