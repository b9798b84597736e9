"""What the commands do, from Python."""

import gc

import pytest
import torch
from checks import counting
from helpers import flip
from torch.multiprocessing.reductions import StorageWeakRef

import shardkeep as sk


def test_verify_names_the_damage(path):
    sk.save({"w": counting(100)}, path)
    report = sk.verify(path)
    assert (report.files, report.has_checksums, report.damage) == (1, True, [])
    flip(next(path.glob("*.shard")), 5)
    assert "'w'" in sk.verify(path).damage[0]
    with pytest.raises(sk.NotFoundError):
        sk.verify(path / "absent")


def test_diff_compares_any_formats(path, tmp_path):
    sk.save({"same": counting(2), "other": counting(2), "only": 1}, path)
    sk.export({"same": counting(2), "other": -counting(2)}, tmp_path / "m.pt")
    report = sk.diff(path, tmp_path / "m.pt")
    assert report.compared == 2
    assert sorted(difference.key for difference in report.differences) == ["only", "other"]
    assert not sk.diff(path, path).differences


def test_a_run_is_listed_and_pruned(path):
    with sk.Checkpointer(path, quiet=True) as run:
        for step in 1, 2, 3:
            run.save({"n": step}, step, metrics={"loss": step})
    rules = {"keep_last": 1, "keep_best": 1, "metric": "loss"}
    assert [info.step for info in sk.prune(path, dry_run=True, **rules)] == [2]
    assert [info.step for info in sk.list_checkpoints(path)] == [1, 2, 3]
    sk.prune(path, **rules)
    assert [info.step for info in sk.list_checkpoints(path)] == [1, 3]
    with pytest.raises(sk.ArgumentError, match="'los'"):
        sk.prune(path, keep_best=1, metric="los")


def test_verify_waits_for_a_background_save(path):
    saving = sk.async_save({"w": counting(4 << 20)}, path)
    assert sk.verify(path).files == 1
    assert saving.done()


def test_an_empty_choice_is_not_taken_for_everything(path):
    sk.save({"n": 1}, path)
    with pytest.raises(sk.ArgumentError, match="`keys`: it is empty"):
        sk.read(path, [])
    with pytest.raises(sk.ArgumentError, match="`parts`: it is empty"):
        sk.load({"n": 0}, path, parts=[])


def test_export_rules_that_cannot_work_are_refused_at_once(path):
    with pytest.raises(sk.ArgumentError, match="fail_on_differing"):
        sk.Checkpointer(path, export_rules={"fail_on_differing": True})


def test_the_tensors_that_a_read_or_a_gather_makes_are_ordinary_and_are_freed(path):
    state = {f"{i}": torch.ones(shape) for i, shape in enumerate([(3,), (2, 0, 3), (), (4, 5)])}
    sk.save(state, path)
    for make in lambda: sk.read(path), lambda: sk.gather(state):
        made = make()
        assert [t.stride() for t in made.values()] == [t.stride() for t in state.values()]
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in made.values()]
        del made
        gc.collect()
        assert [storage.expired() for storage in storages] == [True] * len(state)


@pytest.mark.parametrize("name", ["native", "file.pt"])
def test_inspect_lists_the_keys(tmp_path, name):
    halves = [sk.Sharded(counting(2, 3), (4, 3), (row, 0)) for row in (0, 2)]
    sk.save({"a": {7: [sk.Sharded.join(halves)]}, "step": 1}, tmp_path / "native")
    blocks = [((0, 0), (2, 3)), ((2, 0), (2, 3))]
    if name != "native":
        torch.save(sk.read(tmp_path / "native"), tmp_path / name)
        blocks = [((0, 0), (4, 3))]
    assert sk.inspect(tmp_path / name) == [
        sk.KeyInfo("a.7.0", ("a", 7, 0), "tensor", "float32", (4, 3), blocks, 48, None, {}),
        sk.KeyInfo("step", ("step",), "value", None, None, [], 0, None, {}),
    ]
    with pytest.raises(sk.NotFoundError):
        sk.inspect(tmp_path / "absent")
