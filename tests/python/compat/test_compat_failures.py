"""How the calls fail, and what they refuse."""

import concurrent.futures
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from both import Holder, module, on_both
from checks import counting, files_up_to
from ranks import on_ranks
from torch.distributed.checkpoint.filesystem import FileSystem, SerializationFormat
from torch.distributed.checkpoint.staging import BlockingAsyncStager

import shardkeep as sk
import shardkeep.compat as dcp


@on_both
def test_a_failure_is_a_checkpoint_exception_with_dcps_words(package, path):
    dcp = module(package)
    dcp.save({"net": torch.nn.Linear(3, 2, bias=False)}, checkpoint_id=path)
    with pytest.raises(dcp.CheckpointException, match="Checkpoint already exists"):
        dcp.save({"n": 1}, storage_writer=dcp.FileSystemWriter(path, overwrite=False))
    with pytest.raises(dcp.CheckpointException, match="Missing key in checkpoint"):
        dcp.load({"net": torch.nn.Linear(3, 2)}, checkpoint_id=path)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch") as caught:
        dcp.load({"net": torch.nn.Linear(4, 2, bias=False)}, checkpoint_id=path)
    ((rank, (error, trace)),) = caught.value.failures.items()
    assert (rank, isinstance(error, Exception), isinstance(trace, list)) == (0, True, True)
    with pytest.raises(RuntimeError):
        dcp.load({"n": 0}, checkpoint_id="nowhere://checkpoint")


def test_a_failure_is_also_shardkeeps_error(path):
    with pytest.raises(sk.NotFoundError) as caught:
        dcp.load({"n": 0}, checkpoint_id=path)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, stock.CheckpointException)
        assert isinstance(error, FileNotFoundError)
        assert str(error) == str(caught.value)
        assert str(path) in str(error)

    dcp.save({"w": counting(2, dtype=torch.int64), "own": Holder(n=1)}, checkpoint_id=path)
    with pytest.raises(sk.MismatchError, match=r"^(?!Size mismatch)"):
        dcp.load({"w": torch.zeros(2, dtype=torch.int32)}, checkpoint_id=path)
    own = Holder(n=0)
    own.load_state_dict = mock.Mock(side_effect=KeyError("mine"))
    with pytest.raises(stock.CheckpointException) as caught:
        dcp.load({"own": own}, checkpoint_id=path)
    assert caught.value.state_modified
    assert caught.value.__cause__ is caught.value.failures[0][0] is own.load_state_dict.side_effect


def test_a_background_failure_is_both_too(path):
    with files_up_to(1 << 16):
        future = dcp.async_save({"w": torch.ones(1 << 18)}, checkpoint_id=path)
        with pytest.raises(stock.CheckpointException) as caught:
            future.result()
    assert isinstance(caught.value, sk.StorageError)


def overriding(base, method):
    return type("Own", (base,), {method: lambda *args, **kwargs: None})


def patched(value, **attributes):
    vars(value).update(attributes)
    return value


class OwnFiles(FileSystem):
    pass


@pytest.mark.parametrize(
    ("name", "override", "make"),
    [
        ("planner", "create_global_plan", lambda p, m: overriding(stock.DefaultSavePlanner, m)()),
        ("planner", "_dedup_save_plans", lambda p, m: overriding(stock.DefaultSavePlanner, m)()),
        ("planner", "DefaultSavePlanner", lambda p, m: stock.DefaultLoadPlanner()),
        ("use_collectives", "together", lambda p, m: False),
        ("async_stager", "object", lambda p, m: object()),
        ("async_stager", "stage", lambda p, m: overriding(BlockingAsyncStager, m)()),
        ("storage_writer", "write_data", lambda p, m: overriding(stock.FileSystemWriter, m)(p)),
        ("storage_writer", "finish", lambda p, m: overriding(stock.HuggingFaceStorageWriter, m)(p)),
        ("storage_writer", "finish", lambda p, m: patched(stock.FileSystemWriter(p), finish=print)),
        (
            "storage_writer",
            "OwnFiles",
            lambda p, m: patched(stock.FileSystemWriter(p), fs=OwnFiles()),
        ),
        ("storage_writer", "_extensions", lambda p, m: stock.FileSystemWriter(p, _extensions=[1])),
        (
            "storage_writer",
            "serialization_format",
            lambda p, m: stock.FileSystemWriter(
                p, serialization_format=SerializationFormat.SAFETENSORS
            ),
        ),
    ],
)
def test_a_save_refuses_by_name_what_it_cannot_honour(path, name, override, make):
    with pytest.raises(sk.UnsupportedError, match=f"`{name}.*{override}"):
        dcp.async_save({"w": counting(2)}, checkpoint_id=path, **{name: make(path, override)})
    assert not path.exists()


@pytest.mark.parametrize(
    ("name", "base", "override"),
    [
        ("planner", stock.DefaultLoadPlanner, "create_global_plan"),
        ("storage_reader", stock.FileSystemReader, "read_data"),
        ("storage_reader", dcp.FileSystemReader, "read_metadata"),
        ("storage_reader", stock.HuggingFaceStorageReader, "_process_read_request"),
    ],
)
def test_a_load_refuses_by_name_what_it_cannot_honour(path, name, base, override):
    dcp.save({"n": 1}, checkpoint_id=path)
    own = overriding(base, override)(*[] if name == "planner" else [path])
    with pytest.raises(sk.UnsupportedError, match=f"`{name}`.*`{override}`"):
        dcp.load(state := {"n": 0}, checkpoint_id=path, **{name: own})
    assert state == {"n": 0}


def test_a_subclass_that_only_sets_itself_up_is_taken(path):
    class Writer(dcp.FileSystemWriter):
        def __init__(self, step):
            super().__init__(path / str(step), thread_count=4)

    class Planner(dcp.DefaultSavePlanner):
        def describe(self):
            return "a method that DCP does not know"

    dcp.save({"n": 1}, storage_writer=Writer(7), planner=Planner())
    assert sk.read(path / "7") == {"n": 1}


@pytest.mark.parametrize(
    ("base", "method"),
    [
        ("DefaultSavePlanner", "create_global_plan"),
        ("DefaultSavePlanner", "resolve_data"),
        ("DefaultLoadPlanner", "set_up_planner"),
        ("DefaultLoadPlanner", "commit_tensor"),
    ],
)
@on_ranks(3)
def test_one_ranks_planner_fails_the_call_on_every_rank(path, base, method):
    def fail(*args, **kwargs):
        raise KeyError(f"own {method}")

    dcp.save({"w": counting(2)}, checkpoint_id=path)
    own = type(
        "Own",
        (getattr(dcp, base),),
        {method: fail} if dist.get_rank() == 1 else {"finish_plan": lambda self, plan: plan},
    )
    call = dcp.save if base == "DefaultSavePlanner" else dcp.load
    with pytest.raises(dcp.CheckpointException, match=method) as caught:
        call({"w": torch.ones(2)}, checkpoint_id=path, planner=own())
    assert caught.value.state_modified == (method == "commit_tensor")
    dcp.load(state := {"w": torch.ones(2)}, checkpoint_id=path)
    assert state["w"].tolist() == [0, 1]


@on_ranks(3)
def test_a_forgotten_background_failure_fails_the_next_save_and_no_load(tmp_path):
    dcp.save({"n": 1}, checkpoint_id=tmp_path / "first")
    warnings.filterwarnings("ignore", "a save in the background failed")
    with files_up_to(1 << 16):
        future = dcp.async_save({"w": torch.ones(1 << 18)}, checkpoint_id=tmp_path / "second")
        dcp.load(state := {"n": 0}, checkpoint_id=tmp_path / "first")
        concurrent.futures.wait([future])
    with pytest.raises(dcp.CheckpointException, match="second"):
        dcp.async_save(state, checkpoint_id=tmp_path / "third")
    dcp.async_save(state, checkpoint_id=tmp_path / "third").result()
    assert sk.read(tmp_path / "third") == {"n": 1}
