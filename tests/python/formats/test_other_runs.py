"""Run folders of other trainers, written by stock PyTorch, go on under the Checkpointer."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting, mlp, train, warns_on_rank_0
from helpers import shardkeep
from ranks import on_ranks
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Trainer:
    def __init__(self, seed):
        self.model = mlp(seed)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        random.seed(seed)
        np.random.seed(seed)

    def step(self, count=1):
        for _ in range(count):
            with torch.no_grad():
                self.model[0].bias += torch.rand(()) + random.random() + np.random.rand()
            train(self.model, self.optimizer)
            self.scheduler.step()
        return self.model.state_dict()

    def parts(self, model="model"):
        return {
            model: self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "rng_state": {
                "torch": torch.get_rng_state(),
                "torch_cuda": [],
                "numpy": np.random.get_state(),
                "python": random.getstate(),
            },
        }


def write(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def with_pointer(root, trainer, step):
    write(trainer.parts() | {"iteration": step}, root / f"iter_{step:09}.pt")
    (root / "latest_checkpoint.txt").write_text(f"iter_{step:09}.pt\n")


def by_epoch(root, trainer, step):
    write(trainer.parts("state_dict") | {"epoch": 3}, root / f"epoch_3_step_{step}.pth")


def with_link(root, trainer, step):
    by_epoch(root, trainer, step)
    (root / "latest.pth").unlink(missing_ok=True)
    (root / "latest.pth").symlink_to(f"/where/the/run/was/epoch_3_step_{step}.pth")


def only_latest(root, trainer, _step):
    write(trainer.parts("state_dict") | {"epoch": 3}, root / "latest.pth")


def of_accelerate(root, trainer, step):
    folder, parts = root / f"epoch_3_step_{step}", trainer.parts()
    write({"state_dict": parts["model"]}, root / f"{folder.name}.pth")
    write(parts.pop("model"), folder / "model/pytorch_model_fsdp.bin")
    write(parts.pop("optimizer"), folder / "model/optimizer.bin")
    write(parts | {"epoch": 3}, folder / "metadata.pth")


def by_time(root, trainer, step):
    folder, parts = root / str(1_700_000_000_000 + step), trainer.parts()
    write(parts.pop("model"), folder / "model_state_dict.pt")
    write(
        get_optimizer_state_dict(trainer.model, trainer.optimizer), folder / "optim_state_dict.pt"
    )
    write({key: parts[key] for key in ("scheduler", "rng_state")}, folder / "training_state.pt")


def of_dcp(root, trainer, step):
    dcp.save(trainer.parts(), checkpoint_id=root / str(step))


def of_dcp_parts(root, trainer, step):
    for name, part in (trainer.parts() | {"trainer": {"iteration": step}}).items():
        dcp.save(part, checkpoint_id=root / f"iter_{step:09}" / name)


@pytest.mark.parametrize(
    ("layout", "epoch"),
    [
        (with_pointer, None),
        (by_epoch, 3),
        (with_link, 3),
        (only_latest, 3),
        (of_accelerate, 3),
        (by_time, None),
        (of_dcp, None),
        (of_dcp_parts, None),
    ],
)
def test_a_run_goes_on_as_if_it_had_not_stopped(tmp_path, layout, epoch):
    root, old = tmp_path / "my run é" / "checkpoints", Trainer(0)
    old.step(9)
    layout(root, old, 9)
    old.step()
    layout(root, old, 10)
    wanted = old.step(2)
    (root / "11").mkdir()
    shardkeep("verify", f"{root.parent}/")

    for own_root, options in (tmp_path / "new", {"initial": root}), (root, {}):
        new = Trainer(1)
        state = {"model": new.model, "optim": new.optimizer, "scheduler": new.scheduler}
        state["rng"] = sk.RngState()
        with sk.Checkpointer(own_root, keep_last=1) as run:
            result = run.resume(state, **options)
            assert (result.step, result.epoch) == (10, epoch)
            assert result.source == ("initial" if options else "run")
            assert_same(new.step(2), wanted)
            theirs = set(root.rglob("*"))
            run.save(state, 12).result()
            assert run.resume(state).step == 12
        assert theirs <= set(root.rglob("*"))


@pytest.mark.parametrize(
    "text",
    [
        b"iter_2.pt",
        b"\xef\xbb\xbfiter_2.pt\r\n",
        "iter_2.pt\r\n".encode("utf-16"),
        b" /old/iter_2.pt",
    ],
)
def test_a_pointer_may_have_been_edited(path, text):
    for step in 2, 3:
        write({"step": step}, path / f"iter_{step}.pt")
    (path / "latest_checkpoint.txt").write_bytes(text)
    assert sk.read(path) == {"step": 2}


@pytest.mark.parametrize("text", ["", "iter_4.pt", "../iter_2.pt", "..", "a\0b"])
def test_a_pointer_that_leads_nowhere_is_no_fresh_start(path, text):
    for folder in path, path.parent:
        write({"step": 2}, folder / "iter_2.pt")
    (path / "latest_checkpoint.txt").write_text(text)
    with pytest.raises(sk.CorruptError, match=r"latest_checkpoint\.txt"):
        sk.Checkpointer(path).resume({"step": 0})


def test_numbers_that_are_no_steps_make_no_run(path):
    for name in (
        "0.pt",
        "rank_1.pt",
        "shard_2.pt",
        "step_3.tmp",
        "2024/events",
        "step_4_tmp/.metadata",
    ):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text("never opened")
    with pytest.raises(sk.MismatchError, match="no run to resume"):
        sk.Checkpointer(path).resume({"step": 0})
    assert sk.Checkpointer(path, start_over=True).resume({"step": 0}).source == "fresh"


@pytest.mark.parametrize("mode", ["auto", "rank0"])
@on_ranks(3)
def test_the_first_ranks_get_their_own_ema(path, mode):
    rank = dist.get_rank()
    if rank < 2:
        model = {"model": {"w": counting(3)}, "ema": {"w": counting(3) + rank}}
        write({"model": model, "iteration": 5}, path / f"iter_000000005{'_RANK1' * rank}.pt")
        (path / "latest_checkpoint.txt").write_text("iter_000000005.pt\n")
    dist.barrier()
    state = {"model": {part: {"w": torch.zeros(3)} for part in ("model", "ema")}}
    with warns_on_rank_0(r"different contents under 'model\.ema\.w'"):
        assert sk.Checkpointer(path).resume(state, mode=mode).step == 5
    assert_same(state["model"]["ema"]["w"], counting(3) + (rank == 1))


@on_ranks(2)
def test_one_saved_generator_is_not_given_to_every_rank(path):
    rank = dist.get_rank()
    if rank == 0:
        write({"rng": torch.Generator().manual_seed(7).get_state()}, path)
    dist.barrier()
    torch.manual_seed(8)
    with warns_on_rank_0("loaded only where the key was saved"):
        sk.load({"rng": sk.RngState()}, path)
    assert torch.initial_seed() == 7 + rank


def test_dcp_leaves_out_empty_dicts(path):
    dcp.save({"scaler": {}, "n": 1}, checkpoint_id=path)
    assert not sk.load({"scaler": {}, "n": 0}, path).missing
    with pytest.raises(sk.MismatchError, match="'other'"):
        sk.load({"other": 0}, path)


def test_a_model_that_lacks_its_index_is_an_unfinished_save(path):
    write({"w": counting(2)}, path / "checkpoint-1/pytorch_model.bin")
    write({"w": counting(3)}, path / "checkpoint-2/pytorch_model-00001-of-00002.bin")
    assert_same(sk.read(path), {"w": counting(2)})


def test_a_name_that_claims_millions_of_ranks_is_refused(path):
    write({"w": counting(2)}, path / "rank_0-world_9999999.pt")
    with pytest.raises(sk.CorruptError, match="rank_1-world"):
        sk.read(path)


def a_native_run(root, trainer, step):
    with sk.Checkpointer(root, quiet=True) as run:
        run.save({"model": trainer.model}, step)


@pytest.mark.parametrize("layout", [with_pointer, of_accelerate, of_dcp, a_native_run])
def test_a_run_is_found_from_the_folder_above_and_from_its_checkpoint(path, tmp_path, layout):
    (old := Trainer(0)).step(3)
    layout(path / "checkpoints", old, 3)
    ways = [(path, {}), (tmp_path / "new", {"from_run": path})]
    for one in filter(lambda one: one.is_dir(), (path / "checkpoints").iterdir()):
        ways.append((tmp_path / "new", {"from_run": one}))
    for root, options in ways:
        result = sk.Checkpointer(root).resume({"model": (model := mlp(1))}, **options)
        assert (result.source, result.step) == ("run", 3)
        assert_same(model.state_dict(), old.model.state_dict())


@pytest.mark.parametrize("layout", [with_pointer, a_native_run])
def test_a_plain_save_does_not_hide_a_run(path, layout):
    layout(path, Trainer(0), 3)
    with pytest.raises(sk.ExistsError):
        sk.save({"n": 1}, path, overwrite=True)


@pytest.mark.parametrize("inner", ["", "checkpoints/5"])
def test_an_unfinished_first_save_hides_nothing(path, inner):
    dcp.save({"n": 5}, checkpoint_id=path / inner)
    (path / f"step-000000006-{'0' * 16}").mkdir()
    assert [info.condition for info in sk.Checkpointer(path).checkpoints()] == ["unfinished"]
    assert sk.Checkpointer(path).resume(state := {"n": 0}).source == "run"
    assert state == sk.read(path) == {"n": 5}
