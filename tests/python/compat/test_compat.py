"""Programs that were written for torch.distributed.checkpoint."""

import concurrent.futures
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from checks import assert_same, counting, mlp, run_program, train
from ranks import on_ranks
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import shardkeep as sk
import shardkeep.compat as dcp


class Application(Stateful):
    def __init__(self, wrapper, seed):
        if wrapper == "fsdp1":
            self.model = FullyShardedDataParallel(mlp(seed), device_id=torch.device("cpu"))
        else:
            self.model = fully_shard(
                mlp(seed), mesh=init_device_mesh("cpu", (dist.get_world_size(),))
            )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 / (1 + seed))

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )

    def go_on(self):
        train(self.model, self.optimizer, 2)
        with torch.no_grad():
            return self.model(counting(1, 5))


def first_job(path, wrapper):
    app = Application(wrapper, 0)
    dcp.save({"app": app, "step": 0}, checkpoint_id=path)
    train(app.model, app.optimizer)
    future = dcp.async_save({"app": app, "step": 1}, storage_writer=dcp.FileSystemWriter(path))
    output = app.go_on()
    assert isinstance(future, concurrent.futures.Future)
    assert concurrent.futures.wait([future], timeout=100).done
    assert future.result().bytes_written > 0
    return output.tolist()


def second_job(path):
    state = {"app": Application("fsdp2", 1), "step": 0}
    assert dcp.load(state, storage_reader=dcp.FileSystemReader(path)) is None
    assert state["step"] == 1
    return state["app"].go_on().tolist()


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_a_stateful_with_get_state_dict_changes_its_world_size(jobs, path, wrapper):
    wanted = jobs(2).run(first_job, path, wrapper)[0]
    assert jobs(3).run(second_job, path)[0][0] == pytest.approx(wanted[0], rel=1e-5)


@on_ranks(3)
def test_process_group_and_no_dist(path):
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    dcp.save({"n": rank}, checkpoint_id=path / str(rank), no_dist=True)
    assert sk.read(path / str(rank)) == {"n": rank}
    if rank > 0:
        dcp.save({f"of{rank}": rank}, checkpoint_id=path / "pair", process_group=pair)
        assert sk.read(path / "pair") == {"of1": 1, "of2": 2}


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore::FutureWarning")
@pytest.mark.parametrize("package", [stock, dcp], ids=["stock", "ours"])
def test_it_behaves_as_dcp_does(path, package):
    failure = stock.CheckpointException
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    package.save({"model": model, "optim": optimizer, "n": 4}, checkpoint_id=str(path))
    with pytest.raises(failure):
        package.save({"n": 5}, storage_writer=stock.FileSystemWriter(path, overwrite=False))

    fewer = mlp(1)[:1]
    package.load({"model": fewer}, checkpoint_id=path)
    assert_same(fewer.state_dict(), model[:1].state_dict())
    with pytest.raises(failure):
        package.load({"absent": torch.ones(1)}, checkpoint_id=path)
    state = {"absent": torch.ones(1), "n": 0}
    package.load(
        state, checkpoint_id=path, planner=stock.DefaultLoadPlanner(allow_partial_load=True)
    )
    assert state["n"] == 4

    package.save(
        {"optim": optimizer, "other": mlp(), "raw": io.BytesIO(b"a")}, checkpoint_id=path / "alone"
    )
    other = torch.optim.SGD(model.parameters(), lr=9)
    package.load({"optim": other}, checkpoint_id=path / "alone")
    assert other.param_groups[0]["lr"] == 0.5

    stager = DefaultStager(StagingOptions(False, False, True, False))
    response = package.async_save(
        {"w": counting(2)}, checkpoint_id=path / "late", async_stager=stager
    )
    response.staging_completion.result()
    response.upload_completion.result()
    stager.close()


def test_a_failure_is_the_futures_and_else_the_exits(tmp_path):
    source = """
        import resource
        import shardkeep.compat as dcp
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        too_large = {"w": torch.ones(1 << 20)}
        print(dcp.async_save(too_large, checkpoint_id=sys.argv[1] + "/asked").exception())
        dcp.async_save(too_large, checkpoint_id=sys.argv[1] + "/forgotten")
    """
    result = run_program(tmp_path, source, tmp_path, status=1)
    assert "/asked" in result.stdout
    assert "/forgotten" in result.stderr.splitlines()[-1]


@on_ranks(2)
def test_a_save_needs_no_gloo(path):
    group = dist.new_group([0, 1])
    with mock.patch("shardkeep._ranks.GlooLink") as link:
        dcp.save({"w": counting(2)}, checkpoint_id=path, process_group=group)
        dcp.async_save({"w": counting(2)}, checkpoint_id=path, process_group=group).result()
    link.assert_not_called()
