"""A failure names its own cause, and reaches the caller whose failure it is."""

import os
import stat

import pytest
import torch
import torch.distributed.checkpoint as stock
from checks import assert_same, counting, files_up_to, run_program

import shardkeep as sk
import shardkeep.compat as dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ASSETS = {"config.json": "{}"}


@pytest.mark.filterwarnings("ignore:a save in the background failed")
def test_each_checkpointer_has_its_own_failures(tmp_path):
    full, other = sk.Checkpointer(tmp_path / "full"), sk.Checkpointer(tmp_path / "other")
    with files_up_to(100_000):
        full.save({"w": counting(1 << 20)}, 1)
        other.save({"w": counting(3)}, 1).result()
    sk.save({"w": counting(3)}, tmp_path / "plain")
    other.close()
    with pytest.raises(sk.StorageError, match="a save in the background failed"):
        full.save({"w": counting(3)}, 2)
    full.save({"w": counting(3)}, 3).result()
    assert (full.steps(), other.steps()) == ([3], [1])


def test_assets_do_not_hide_what_is_wrong_with_a_save(path):
    run = sk.Checkpointer(path, assets=ASSETS)
    with pytest.raises(sk.Error, match=r"'x'.*object"):
        run.save({"x": object()}, 1)
    with pytest.raises(sk.ArgumentError, match="tag"):
        run.save({"x": 1}, 1, tag=3)
    with pytest.raises(sk.ArgumentError, match=r"'_assets'.*Rename that key"):
        run.save({"_assets": 1}, 1)


def test_a_state_that_is_one_object_is_saved_with_assets(path):
    with sk.Checkpointer(path, assets=ASSETS) as run:
        run.save(saved := torch.nn.Linear(2, 2), 1)
    with sk.Checkpointer(path, assets=ASSETS) as run:
        run.resume(model := torch.nn.Linear(2, 2))
    assert torch.equal(model.weight, saved.weight)


@pytest.mark.parametrize("own", [counting(2), {"t": counting(2)}])
def test_tensors_under_the_key_for_assets_are_exported(tmp_path, own):
    sk.export({"_assets": own, "w": counting(3)}, tmp_path / "out.safetensors")
    assert len(sk.read(tmp_path / "out.safetensors")) == 2


def test_a_limit_on_threads_is_named(tmp_path):
    """A stack that no thread can have gives the error of `ulimit -u`, which does not bind root."""
    result = run_program(
        tmp_path,
        """
        import ctypes
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
        assert libc.pthread_setattr_default_np(attributes) == 0
        for save in sk.save, sk.async_save:
            try:
                save({"w": torch.ones(3)}, sys.argv[1])
            except sk.StorageError as error:
                print(error)
        """,
        tmp_path / "checkpoint",
    )
    assert result.stdout.count("cannot start a thread. Raise the limit") == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda state, path: sk.save(state, path, overwrite=True),
        lambda state, path: sk.export(state, path, overwrite=True, assets=ASSETS),
        lambda state, path: sk.export(state, path, overwrite=True, format="dcp"),
        lambda state, path: sk.export(state, path, overwrite=True, format="torch"),
    ],
)
def test_an_overwrite_keeps_the_mode_and_the_group(path, write):
    def everything():
        return [path, *path.rglob("*")]

    def access(one):
        return one.is_dir(), stat.S_IMODE(one.stat().st_mode), one.stat().st_gid

    # A user with one group can only show that the mode is kept.
    group = 4321 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    write({"w": counting(3)}, path)
    for one in everything():
        os.chown(one, -1, group)
        one.chmod(0o750 if one.is_dir() else 0o640)
    before = set(map(access, everything()))
    write({"w": counting(4)}, path)
    assert set(map(access, everything())) == before


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: dcp.save(state, checkpoint_id=path),
        lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
        lambda state, path: sk.save(state, path, overwrite=True),
    ],
)
def test_stock_dcp_never_reads_the_values_that_were_replaced(path, save):
    stock.save({"w": counting(3)}, checkpoint_id=path)
    save({"w": counting(3) + 1}, path)
    assert not list(path.glob("*.distcp"))
    assert_same(sk.read(path), {"w": counting(3) + 1})
    with pytest.raises(stock.CheckpointException, match=r"import shardkeep\.compat"):
        stock.load({"w": torch.zeros(3)}, checkpoint_id=path)


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_what_stock_dcp_saves_over_ours_is_loaded(path):
    dcp.save({"w": counting(3)}, checkpoint_id=path)
    os.utime(path / "index.pb", (1e9, 1e9))
    stock.save({"w": counting(3) + 1}, checkpoint_id=path)
    assert_same(sk.read(path), {"w": counting(3) + 1})


def test_dcps_files_go_only_when_a_save_overwrites_them(path):
    stock.save({"w": counting(3)}, checkpoint_id=path)
    assert "stays" in sk.convert(path, path, overwrite=True).warnings[0]
    stock.load(state := {"w": torch.zeros(3)}, checkpoint_id=path)
    assert_same(state, sk.read(path))
    for file in path.iterdir():
        if file.suffix != ".distcp":
            file.unlink()
    with pytest.raises(sk.ExistsError, match="distcp"):
        sk.save(state, path)


def test_a_host_that_looks_for_dcps_marker_finds_it(path):
    dcp.save({"w": counting(3)}, checkpoint_id=path)
    assert (path / ".metadata").is_file()
    (path / "index.pb").unlink()
    with pytest.raises(sk.CorruptError, match=r"index\.pb"):
        sk.read(path)
