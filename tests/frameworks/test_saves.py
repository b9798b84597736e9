"""What the plug-ins share: drafts, and the chores that follow a commit."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
from migration import during_save

import shardkeep as sk
from shardkeep._plugins import folders
from shardkeep._plugins.saves import Saves

pytestmark = pytest.mark.quick


def test_a_save_is_still_published_after_an_interrupted_wait(tmp_path, request):
    # A shell starts its background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    saves, release, done = Saves(), threading.Event(), []
    with during_save(1, lambda: release.wait(20)):
        saves.start({"step": 1}, tmp_path / "c", sk.ALONE)
    saves.after_commit(lambda: done.append(os.listdir(tmp_path)))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        saves.wait()
    threading.Timer(0.3, release.set).start()
    saves.close()
    assert done == [["c"]]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_takes_the_place_of_a_file(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("ctypes.CDLL", lambda _: mock.Mock(renameat2=lambda *_: -1))
    (tmp_path / "last.ckpt").write_text("old")
    (saves := Saves()).start({"step": 1}, tmp_path / "last.ckpt", sk.ALONE)
    saves.close()
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert sk.read(tmp_path / "last.ckpt") == {"step": 1}


def test_only_drafts_that_nobody_writes_to_are_removed(tmp_path):
    dead, live = (folders.draft_of(tmp_path / name) for name in ("dead", "live"))
    for draft in dead, live:
        draft.mkdir()
        (draft / "data").touch()
    for path in dead, dead / "data", live:
        os.utime(path, (0, time.time() - 4000))
    (saves := Saves()).start({"step": 1}, tmp_path / "c", sk.ALONE)
    saves.close()
    assert sorted(os.listdir(tmp_path)) == [live.name, "c"]
