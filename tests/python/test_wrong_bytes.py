"""A load gives one version of the saved bytes, or an error."""

import ctypes
import json
import os
import pathlib
import threading
import zipfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting
from helpers import flip
from ranks import on_ranks
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def flip_within(file, tensor):
    """Changes a byte in the middle of a tensor's storage."""
    stored = bytes(tensor.untyped_storage())
    flip(file, file.read_bytes().index(stored) + len(stored) // 2)


def on_rank_0(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


@pytest.mark.parametrize("mode", ["direct", "exchange", "rank0"])
@on_ranks(3)
def test_a_changed_byte_fails_a_load_of_its_whole_storage(tmp_path, mode):
    mesh, file = init_device_mesh("cpu", (3,)), tmp_path / "saved.pt"
    # Short rows make the ranks' reads of columns overlap, and long ones leave gaps between them.
    for saved in counting(700, 301), counting(7, 9001), counting(301, 700).t():
        for damaged in False, True:
            on_rank_0(lambda saved=saved: torch.save({"a": counting(5), "w": saved}, file))
            if damaged:
                on_rank_0(lambda saved=saved: flip_within(file, saved))
            for placement in Shard(0), Shard(1), Replicate():
                state = {"w": distribute_tensor(torch.zeros(saved.shape), mesh, [placement])}
                if damaged:
                    with pytest.raises(sk.CorruptError, match="the CRC of 'w'") as error:
                        sk.load(state, file, mode=mode)
                    assert error.value.state_modified
                else:
                    sk.load(state, file, mode=mode)
                    assert torch.equal(state["w"].full_tensor(), saved)
            sk.load({"a": torch.zeros(5)}, file, mode=mode)


@pytest.mark.parametrize("kind", ["torch", "dcp", "zstd"])
def test_a_changed_byte_fails_a_read_and_a_conversion(path, tmp_path, kind):
    saved = torch.randint(256, (300_000,), dtype=torch.uint8, generator=torch.Generator())
    if kind == "torch":
        torch.save({"w": saved}, file := path)
    else:
        writer = dcp.FileSystemWriter(path, _extensions=[ZStandard()] if kind == "zstd" else [])
        dcp.save({"w": saved}, storage_writer=writer)
        file = path / "__0_0.distcp"
    assert_same(sk.read(path), {"w": saved})
    flip(file, 200_000)
    with pytest.raises(sk.CorruptError, match="CRC"):
        sk.read(path)
    with pytest.raises(sk.CorruptError, match="CRC"):
        sk.convert(path, tmp_path / "converted")
    assert not (tmp_path / "converted/index.pb").exists()


def test_views_of_storages_that_were_zipped_again(tmp_path, monkeypatch):
    storages = [counting(3_000_000) + i for i in range(2)]
    saved = {f"{j}.{i}": whole[j::50] for j in range(50) for i, whole in enumerate(storages)}
    torch.save(saved, tmp_path / "stored.pt")
    with (
        zipfile.ZipFile(tmp_path / "stored.pt") as stored,
        zipfile.ZipFile(tmp_path / "zipped.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out,
    ):
        for name in stored.namelist():
            out.writestr(name, stored.read(name))
    assert_same(sk.read(tmp_path / "zipped.pt"), saved)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(sk.StorageError, match="TMPDIR"):
        sk.read(tmp_path / "zipped.pt")


def test_a_fallback_leaves_no_damaged_bytes_unreported(path):
    with sk.Checkpointer(path) as run:
        run.save({"a": counting(3)}, 1)
        saved = run.save({"a": counting(3) + 1, "b": counting(1000), "n": 2}, 2).result().path
    flip_within(next((path / saved).glob("*.shard")), counting(1000))

    def resume():
        state = {"a": torch.zeros(3), "b": torch.zeros(1000), "n": 0}
        with pytest.warns(sk.CheckpointWarning, match="STEP 2 IS DAMAGED"):
            return sk.Checkpointer(path).resume(state, strict=False).step, state

    with pytest.raises(sk.MismatchError, match="does not fill 'b'") as error:
        resume()
    assert error.value.state_modified
    assert_same(list(resume()), [1, {"a": counting(3), "b": torch.zeros(1000), "n": 0}])


@pytest.mark.parametrize("form", ["hf", "dcp"])
def test_a_load_takes_one_version_of_a_folder_that_is_being_overwritten(tmp_path, form):
    def version(number):
        return {f"w{i}": torch.full((64,), float(number)) for i in range(24)}

    for number in 0, 1:
        sk.save(version(number), tmp_path / f"v{number}")
    options = {"max_file_size": 256} if form == "hf" else {"world_size": 24}
    folders = [tmp_path / "live", tmp_path / "next"]
    for number, folder in enumerate(folders):
        sk.convert(tmp_path / f"v{number}", folder, format=form, **options)
    done = threading.Event()

    def swap():
        """What an overwriting export does last, only far more often."""
        exchange, here = ctypes.CDLL(None).renameat2, -100
        while not done.wait(0.002):
            assert exchange(here, bytes(folders[0]), here, bytes(folders[1]), 2) == 0

    (swapping := threading.Thread(target=swap)).start()
    seen = set()
    try:
        for _ in range(300):
            try:
                loaded = sk.read(folders[0]).values()
                seen.add(frozenset(torch.cat(list(loaded)).tolist()))
            except sk.StorageError as error:
                assert "replaced" in str(error)  # noqa: PT017
    finally:
        done.set()
        swapping.join()
    assert seen
    assert seen <= {frozenset([0.0]), frozenset([1.0])}


@pytest.mark.parametrize("mode", ["auto", "direct", "exchange"])
@on_ranks(2)
def test_each_nodes_own_copy_is_compared_whole(tmp_path, mode):
    (own := tmp_path / str(dist.get_rank())).mkdir()
    before = os.getcwd()
    os.chdir(own)
    try:
        saved = counting(1 << 20)
        save_file({"w": saved}, "model.safetensors")
        dist.barrier()
        sk.load(state := {"w": torch.zeros(1 << 20)}, "/proc/self/cwd/model.safetensors", mode=mode)
        assert torch.equal(state["w"], saved)
        saved[5000] += dist.get_rank()
        save_file({"w": saved}, "model.safetensors")
        os.utime("model.safetensors", (1e9, 1e9))
        dist.barrier()
        with pytest.raises(sk.StorageError, match="ranks 0 and 1 do not see the same"):
            sk.load(state, "/proc/self/cwd/model.safetensors", mode=mode)
    finally:
        os.chdir(before)


@pytest.mark.parametrize("sign", ["config", "download", "gap"])
@on_ranks(3)
def test_a_missing_ranks_safetensors_are_noticed(path, sign):
    mesh = init_device_mesh("cpu", (3,))
    state = {"model.embed_tokens.weight": distribute_tensor(counting(9, 4), mesh, [Shard(0)])}
    if sign == "gap":
        state = {f"of_rank_{dist.get_rank()}": counting(2)}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(path, save_distributed=True))
    if dist.get_rank() > 0:
        return
    files = sorted(path.glob("shard-*"))
    if sign == "config":
        (path / "config.json").write_text(json.dumps({"vocab_size": 9}))
    assert sk.read(path)
    if sign == "download":
        files[2].rename(f"{files[2]}.incomplete")
    else:
        files[1 if sign == "gap" else 2].unlink()
    with pytest.raises(sk.CorruptError, match="lacks a rank's file"):
        sk.read(path)


class Repacker:
    """Gives a tensor of the state other memory whenever its own state is asked for or loaded."""

    def __init__(self, tensor):
        self.tensor, self.earlier = tensor, []

    def state_dict(self):
        self.earlier.append(self.tensor.data)
        self.tensor.data = self.tensor.data.clone()
        return {"n": 1}

    def load_state_dict(self, _):
        self.state_dict()


def repacked(value):
    tensor = torch.full((100_000,), value)
    return {"other": torch.ones(3), "t": tensor, "repacker": Repacker(tensor)}


def test_a_second_attempt_fills_the_memory_that_a_tensor_has_by_then(path):
    with sk.Checkpointer(path) as run:
        run.save(repacked(1.0), 1)
        newest = run.save(repacked(2.0), 2).result().path
    flip(next(pathlib.Path(newest).glob("*.shard")), 200_000)
    with pytest.warns(sk.CheckpointWarning, match="DAMAGED"):
        assert sk.Checkpointer(path).resume(state := repacked(0.0)).step == 1
    assert state["t"].unique().tolist() == [1.0]


def test_a_supplied_value_fills_the_memory_that_a_tensor_has_by_then(path):
    class Supplier(sk.Callbacks):
        def on_load_start(self):
            return {"t": torch.full((100_000,), 7.0)}

    with sk.Checkpointer(path) as run:
        run.save(repacked(1.0), 1)
    sk.Checkpointer(path, callbacks=Supplier()).resume(state := repacked(0.0))
    assert state["t"].unique().tolist() == [7.0]
