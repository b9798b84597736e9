"""Folders that stock torch.distributed.checkpoint has written."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting, mlp
from helpers import flip, shardkeep
from ranks import on_ranks
from setups import SETUPS, llama, mesh, plain
from test_compat import Application, second_job
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def tree(spread=lambda tensor, *placements: tensor):
    return {
        "model": {
            "a.b": spread(counting(5, 3), Shard(0), Shard(0)),
            "a": {"c": spread(counting(3, 700), Replicate(), Shard(1))},
        },
        "turned": counting(4, 5).T,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "list": [{"n": 1, "t": counting(2)}, {"betas": (0.5, None)}],
        "text": "é",
    }


def save_tree(path, how):
    state = tree(lambda tensor, *placements: distribute_tensor(tensor, mesh(2, 2), placements))
    if how == "safetensors":
        writer = dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)
        dcp.save({"x": state["model"]["a.b"], "y": state["model"]["a"]["c"]}, storage_writer=writer)
        return
    writer = dcp.FileSystemWriter(
        path, single_file_per_rank=how != "many files", _extensions=[ZStandard()] * (how == "zstd")
    )
    dcp.save(state, storage_writer=writer)


@pytest.mark.parametrize("how", ["plain", "zstd", "many files"])
def test_nesting_values_and_chunks(jobs, path, how):
    jobs(4).run(save_tree, path, how)
    assert_same(sk.read(path), tree())
    assert "structure only" not in shardkeep("verify", path).stdout
    assert "rank 3" in shardkeep("inspect", path, "--map", "model.a.b").stdout
    shardkeep("convert", path, native := path.with_name("native"))
    assert_same(sk.read(native), tree())


def test_each_ranks_safetensors(jobs, path):
    jobs(4).run(save_tree, path, "safetensors")
    for source in path, min(path.glob("shard-*")):
        assert_same(sk.read(source), {"x": counting(5, 3), "y": counting(3, 700)})


@on_ranks(2)
def test_ranks_that_saved_without_collectives_get_their_own(path):
    def make(own):
        rows = distribute_tensor(counting(5) * (own >= 0), mesh(2), [Shard(0)], src_data_rank=None)
        return {"rows": rows, "rng": torch.full((2,), own), "position": own}

    saved = make(torch.distributed.get_rank())
    dcp.save(saved, checkpoint_id=path, use_collectives=False)
    torch.distributed.barrier()
    sk.load(state := make(-1), path)
    assert_same(state.pop("rows").full_tensor(), counting(5))
    assert_same(state, {key: saved[key] for key in state})


def save_alone(path, zstd):
    state = {"same": counting(3, 700), "own": counting(2) + torch.distributed.get_rank()}
    writer = dcp.FileSystemWriter(path, _extensions=[ZStandard()] * zstd)
    dcp.save(state, storage_writer=writer, use_collectives=False)


@pytest.mark.parametrize("zstd", [False, True])
def test_equal_copies_that_were_saved_without_collectives_are_one(jobs, path, zstd):
    jobs(2).run(save_alone, path, zstd)
    sk.load(state := {"same": torch.zeros(3, 700)}, path)
    assert_same(state["same"], counting(3, 700))
    with pytest.raises(sk.MismatchError, match="different contents under 'own', so"):
        sk.read(path)


def test_only_a_list_that_has_lost_an_item_becomes_a_dict(path):
    dcp.save({"gap": [{}, {"n": 1}], "whole": [{"n": 2}]}, checkpoint_id=path)
    assert sk.read(path) == {"gap": {1: {"n": 1}}, "whole": [{"n": 2}]}


def save_trainer(path, flat):
    trainer = SETUPS["fsdp2_tensor_parallel"](llama(0))
    trainer.step(0)
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optim = get_state_dict(trainer.model, trainer.optimizer, options=options)
    dcp.save({"model": model, "optim": optim, "scheduler": trainer.scheduler}, checkpoint_id=path)


def go_on(path, mode):
    trainer = SETUPS["fsdp1"](llama(1))
    sk.load(trainer.state, path, mode=mode)
    return [trainer.step(number) for number in (1, 2, 3)]


@pytest.mark.parametrize(("flat", "mode"), [(False, "auto"), (False, "rank0"), (True, "exchange")])
def test_the_keys_of_get_state_dict_load_into_live_objects(jobs, path, flat, mode):
    jobs(4).run(save_trainer, path, flat)
    whole = plain(llama(0))
    wanted = [whole.step(number) for number in range(4)][1:]
    losses = torch.tensor(jobs(3).run(go_on, path, mode), dtype=torch.float64).mean(0)
    assert losses.tolist() == pytest.approx(wanted, rel=2e-6)


def save_application(path):
    app = Application("fsdp2", 0)
    app.go_on()
    dcp.save({"app": app, "step": 1}, checkpoint_id=path)
    return app.go_on().tolist()


def test_a_program_that_changes_its_import_resumes_from_its_old_checkpoint(jobs, path):
    wanted = jobs(2).run(save_application, path)[0]
    assert jobs(3).run(second_job, path)[0][0] == pytest.approx(wanted[0], rel=1e-5)


def test_milestones_are_numbers_again(path):
    def make(milestones):
        return torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD(mlp().parameters()), milestones)

    dcp.save({"s": make([2, 5])}, checkpoint_id=path)
    sk.load({"s": (scheduler := make([9]))}, path)
    assert scheduler.milestones == {2: 1, 5: 1}


@on_ranks(2)
def test_damage_is_named(path):
    state = {"w": distribute_tensor(counting(2000), mesh(2), [Shard(0)])}
    dcp.save(state, checkpoint_id=path)
    if torch.distributed.get_rank() == 1:
        return
    data, metadata = path / "__1_0.distcp", path / ".metadata"
    flip(data, 2000)
    assert "CRC" in shardkeep("verify", path, status=1).stdout
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(sk.CorruptError, match=r"__1_0\.distcp.*ends within 'w'"):
        sk.read(path)
    data.unlink()
    with pytest.raises(sk.CorruptError, match=r"__1_0\.distcp' is missing"):
        sk.read(path)

    original = metadata.read_bytes()
    changed = pickle.loads(original)
    changed.state_dict_metadata["w"].chunks.pop()
    changed.storage_data.popitem()
    metadata.write_bytes(pickle.dumps(changed))
    with pytest.raises(sk.CorruptError, match=r"'w'.*gap"):
        sk.read(path)
    metadata.write_bytes(original.replace(b"__0_0.distcp", b"../00.distcp"))
    with pytest.raises(sk.CorruptError, match="not a file of its own folder"):
        sk.read(path)
    metadata.unlink()
    with pytest.raises(sk.NotFoundError, match="hidden files"):
        sk.read(path)
