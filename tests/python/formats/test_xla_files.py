"""Files in the layout of torch_xla's FSDP, which is imitated here."""

import sys
import types

import pytest
import torch
from checks import assert_same, train
from helpers import shardkeep
from setups import mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

RANKS = 3
INNER = "_fsdp_wrapped_module."


def trained(seed=0, steps=2):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(5, 60), torch.nn.BatchNorm1d(60), torch.nn.Linear(60, 7)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, steps)
    return model, optimizer


def cut(tensor, rank, by_rows):
    tensor = tensor.detach() if by_rows else tensor.detach().flatten()
    padding = -len(tensor) % (RANKS * (1 if by_rows else 128))
    return (
        torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])]).chunk(RANKS)[rank].clone()
    )


def file_of(rank, how):
    """Each layer has a wrapper of its own."""
    model, optimizer = trained()
    metadata = {"world_size": RANKS, "rank": rank, "shard_info": {}, "flatten_info": {}}
    weights, state = {}, {}
    for number, layer in model.named_children():
        wrapper, own = INNER + number, dict(layer.named_parameters())
        groups = {f"_fpw_module.{name}": [p] for name, p in own.items()}
        if how == "flat":
            shapes, counts = (
                [list(p.shape) for p in own.values()],
                [p.numel() for p in own.values()],
            )
            metadata["flatten_info"][f"{wrapper}.{INNER}flat_param_0"] = [
                list(groups),
                shapes,
                counts,
            ]
            groups = {"flat_param_0": list(own.values())}
        for name, members in groups.items():

            def joined(tensors):
                return torch.cat([t.flatten() for t in tensors]) if how == "flat" else tensors[0]

            shard = f"_fsdp_shard.{INNER}{name}".replace(".", "_FSDP_SHARD_SEPARATOR_")
            facts = {"_orig_name": INNER + name, "_orig_size": list(joined(members).shape)}
            metadata["shard_info"].setdefault(wrapper, {})[shard] = facts
            weights[f"{wrapper}.{shard}"] = cut(joined(members), rank, how == "rows")
            state[len(state)] = {"step": optimizer.state[members[0]]["step"]} | {
                key: cut(joined([optimizer.state[p][key] for p in members]), rank, how == "rows")
                for key in ("exp_avg", "exp_avg_sq")
            }
        weights |= {f"{wrapper}.{INNER}{name}": buffer for name, buffer in layer.named_buffers()}
    groups = [optimizer.state_dict()["param_groups"][0] | {"params": list(state)}]
    optim = {"state": state, "param_groups": groups}
    return {"model": weights, "optimizer": optim, "shard_metadata": metadata}


class TensorReference:
    __module__ = "torch_xla.utils.serialization"


def put_aside(tree, folder):
    if isinstance(tree, dict):
        return {key: put_aside(value, folder) for key, value in tree.items()}
    if not isinstance(tree, torch.Tensor) or tree.ndim == 0:
        return tree
    folder.mkdir(exist_ok=True)
    reference = TensorReference()
    reference.tid = len(list(folder.iterdir()))
    torch.save(tree, folder / f"tensor_{reference.tid}.pt")
    return reference


@pytest.fixture
def write(path, monkeypatch):
    for name in "torch_xla", TensorReference.__module__:
        monkeypatch.setitem(
            sys.modules, name, types.SimpleNamespace(TensorReference=TensorReference)
        )

    def write(how, change=lambda file: None):
        path.mkdir()
        for rank in range(RANKS):
            target = path / f"ckpt_rank-{rank:08}-of-{RANKS:08}.pth"
            change(file := file_of(rank, how))
            if how == "aside":
                file = put_aside(file, target.with_suffix(".pth.tensors"))
            torch.save(file, target)

    return write


def load_into_shards(path, wanted):
    model, _ = trained(1, 0)
    optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh(2)).parameters())
    sk.load(state := {"model": model, "optimizer": optimizer}, path)
    got = sk.gather(state)
    if got is not None:
        assert_same(got, sk.read(wanted))


@pytest.mark.parametrize("how", ["plain", "flat", "rows", "aside"])
def test_the_model_and_the_optimizer_load_into_other_shards(jobs, write, path, how):
    write(how)
    assert_same(sk.read(min(path.iterdir()))["model"], dict(trained()[0].state_dict()))
    shardkeep("verify", path)
    sk.save(dict(zip(("model", "optimizer"), trained(), strict=True)), path.with_name("wanted"))
    jobs(2).run(load_into_shards, path, path.with_name("wanted"))


def regroup(*groups):
    def change(file):
        optim = file["optimizer"]
        order = [position for group in groups for position in group]
        optim["state"] = {new: optim["state"][old] for new, old in enumerate(order)}
        settings = optim["param_groups"][0]
        optim["param_groups"] = [settings | {"params": list(map(order.index, g))} for g in groups]

    return change


def test_groups_are_told_apart_by_their_shapes(write, path):
    write("rows", regroup([1, 2, 3, 5], [0, 4]))
    model, optimizer = trained()
    state = sk.read(path)["optimizer"]["state"]
    assert_same(state, {name: optimizer.state[p] for name, p in model.named_parameters()})


def test_positions_that_could_mean_other_parameters_are_not_guessed(write, path):
    write("rows", regroup([2], [0, 1, 3, 4, 5]))
    model, optimizer = trained(1)
    sk.load({"model": model}, path)
    with pytest.raises(sk.Error, match="does not name"):
        sk.load({"model": model, "optimizer": optimizer}, path)


def test_a_missing_file_is_named(write, path):
    write("aside")
    (path / "ckpt_rank-00000001-of-00000003.pth.tensors/tensor_2.pt").unlink()
    with pytest.raises(sk.CorruptError, match=r"00000001.*tensor_2\.pt' is missing"):
        sk.read(path)
