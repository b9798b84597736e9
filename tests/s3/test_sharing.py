"""Incremental saves and `copy`, in a bucket of MinIO."""

import itertools

import pytest
from checks import assert_same, counting

import shardkeep as sk
from tools.s3_proxy import google


def state_at(step):
    return {"frozen": counting(2_500_000), "trained": counting(1000) + step}


def save_steps(root, steps):
    with sk.Checkpointer(root, keep_last=3) as run:
        run.resume(state_at(0))
        return [run.save(state_at(step), step, pinned=step == 1).result() for step in steps]


def test_unchanged_tensors_are_copied_within_the_bucket(folder):
    reports = save_steps(folder / "run", [1, 2, 3]) + save_steps(folder / "run", [4, 5])
    assert [report.bytes_written < 10_000 for report in reports] == [False, False, True, True, True]
    assert_same(sk.read(folder / "run"), state_at(5))
    assert sk.verify(folder / "run", all=True).damage == []
    assert not folder.uploads()


def test_a_store_that_cannot_copy_gets_everything(folder, proxy, through):
    proxy.rule = google
    assert [report.bytes_reused for report in save_steps(through("run"), [1, 2, 3])] == [0] * 3
    assert_same(sk.read(folder / "run"), state_at(3))
    assert not folder.uploads()


def test_a_shared_object_that_has_gone_bad_is_written_afresh(folder):
    save_steps(folder / "run", [1, 2])
    name = next(n for n in folder.names() if "-000000001-" in n and n.endswith("-0.shard"))
    folder.put(name, b"x" + folder.get(name)[1:])
    with pytest.warns(sk.CheckpointWarning, match="is damaged"):
        save_steps(folder / "run", [3])
    assert sk.verify(folder / "run").damage == []


def test_a_run_goes_to_the_bucket_and_back(folder, tmp_path):
    save_steps(tmp_path / "run", range(1, 6))
    (tmp_path / "run/log.txt").write_text("a line")
    hops = [tmp_path / "run", folder / "a", folder / "b", tmp_path / "back"]
    for source, target in itertools.pairwise(hops):
        assert sk.copy(source, target).bytes_shared > 20_000_000
        assert sk.list_checkpoints(target) == sk.list_checkpoints(tmp_path / "run")
        assert sk.copy(source, target).bytes_copied == 0
    assert sk.verify(tmp_path / "back", all=True).damage == []
    assert (tmp_path / "back/log.txt").read_text() == "a line"
    assert not folder.uploads()
