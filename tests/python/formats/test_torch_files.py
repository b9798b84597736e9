"""Files of torch.save, as stock PyTorch writes them and as people have them."""

import argparse
import collections
import fractions
import io
import json
import pathlib
import pickle
import random
import zipfile
from random import Random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, mlp, train
from helpers import flip, shardkeep
from ranks import on_ranks
from setups import SETUPS, llama, mesh, plain
from test_values import Marker, describe
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk

FORMS = {
    "zip": {},
    "protocol 5": {"pickle_protocol": 5},
    "legacy": {"_use_new_zipfile_serialization": False},
    "legacy, protocol 1": {"_use_new_zipfile_serialization": False, "pickle_protocol": 1},
}


def views():
    base = counting(6, 8)
    return {
        "base": base,
        "same": base,
        "rows": base[2:4],
        "columns": base[:, 1:7:2],
        "turned": counting(1100, 1000).T,
        "channels": counting(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "expanded": counting(3).expand(4, 3),
        "scalar": base[3, 3],
        "empty": base[:0],
        "parameter": torch.nn.Parameter(counting(2)),
        "conjugate": torch.tensor([1 + 2j, 3 - 4j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "types": [counting(3, dtype=t) for t in (torch.bfloat16, torch.int8, torch.bool)],
    }


@pytest.mark.parametrize("form", FORMS)
def test_views_and_shared_storage(path, form):
    torch.save(views(), path, **FORMS[form])
    assert_same(state := sk.read(path), views())
    assert state["same"] is state["base"]
    assert "ok" in shardkeep("verify", path).stdout
    shardkeep("convert", path, native := path.with_name("native"), "--world-size", 3)
    assert "identical" in shardkeep("diff", path, native).stdout


def test_newer_dtypes(path):
    state = {str(t): counting(4, dtype=t)[1:] for t in (torch.float8_e5m2, torch.uint32)}
    torch.save(state, path)
    assert_same(sk.read(path), state)


VALUES = [
    [None, True, 255, 65535, -1, 2**31, -(2**63), 2**63, -(2**200), 0.1, "é€", b"\xff\0", b"", ()],
    {(1, 2): 3},
    {1},
    frozenset({2}),
    1j,
    bytearray(b"\x80"),
    range(3),
    collections.deque([1], 4),
    collections.Counter({5: 1}),
    collections.defaultdict(int, a=1),
    argparse.Namespace(out=pathlib.Path("/a/b"), n=[collections.OrderedDict(a=1)]),
    np.arange(6, dtype=">i2").reshape(2, 3),
    np.float32(1.5),
    (torch.Size([2]), torch.bfloat16, torch.device("cuda", 1), torch.device("cpu")),
    random.Random(1).getstate(),
    np.random.RandomState(1).get_state(),
    [np.random.default_rng(1).bit_generator.state],
]


@pytest.mark.parametrize("protocol", [2, 4])
def test_plain_values(path, protocol):
    torch.save(dict(enumerate(VALUES)), path, pickle_protocol=protocol)
    assert list(map(describe, sk.read(path).values())) == list(map(describe, VALUES))


def test_an_unknown_class_is_named_and_never_run(path, tmp_path):
    saved = {"w": counting(2), "code": Marker(tmp_path / "ran"), "in": [Random(1)]}
    torch.save(saved | {"sparse": torch.eye(2).to_sparse(), "module": mlp()}, path)
    state = sk.read(path, allow_pickle=True)
    assert state["in"] == [sk.Opaque("random.Random")]
    assert "Sequential" in state["module"].description
    assert "random.Random" in shardkeep("inspect", path).stdout
    sk.load(wanted := {"w": torch.zeros(2)}, path)
    assert wanted["w"].tolist() == [0, 1]
    with pytest.raises(sk.UnsupportedError, match=r"'in'.*random\.Random"):
        sk.load({"in": None}, path)
    assert not (tmp_path / "ran").exists()


def test_only_what_is_wanted_is_read(path):
    torch.save({"large": counting(1024, 1024), "small": counting(4)}, path)
    rows = sk.Sharded(torch.zeros(16, 1024), (1024, 1024), (512, 0))
    assert sk.load({"large": rows}, path).bytes_read < 1.2 * rows.local.nbytes
    assert_same(rows.local, counting(1024, 1024)[512:528])


@pytest.mark.parametrize("setup", ["fsdp2", "fsdp1_original", "zero", "tensor_parallel"])
@on_ranks(3)
def test_a_trainers_file_resumes_in_shards(path, setup):
    whole = plain(llama(0))
    whole.step(0)
    if dist.get_rank() == 0:
        torch.save({key: part.state_dict() for key, part in whole.state.items()}, path)
    dist.barrier()
    trainer = SETUPS[setup](llama(1))
    sk.load(trainer.state, path)
    got, wanted = sk.gather(trainer.state), sk.gather(whole.state)
    if got is not None:
        assert_same(got, wanted)


def test_an_optimizer_by_position_must_have_as_many_parameters(path):
    model = mlp()
    torch.save({"o": torch.optim.SGD(model.parameters(), lr=0.5).state_dict()}, path)
    sk.load({"o": sk.OptimizerState(model, same := torch.optim.SGD(model.parameters()))}, path)
    assert same.param_groups[0]["lr"] == 0.5
    with pytest.raises(sk.MismatchError, match="with 4 parameters, and has 2"):
        sk.load({"o": sk.OptimizerState(model, torch.optim.SGD(model[0].parameters()))}, path)


@pytest.mark.parametrize("mode", ["direct", "exchange", "rank0"])
@on_ranks(3)
def test_every_mode_takes_views_and_values(path, mode):
    if dist.get_rank() == 0:
        torch.save(views() | {"n": [7]}, path)
    dist.barrier()
    wanted = {k: distribute_tensor(views()[k], mesh(3), [Shard(1)]) for k in ("turned", "columns")}
    state = {key: torch.zeros_like(tensor) for key, tensor in wanted.items()}
    sk.load(whole := state | {"n": None}, path, mode=mode)
    assert whole["n"] == [7]
    for key, tensor in wanted.items():
        assert_same(state[key].to_local(), tensor.to_local())


def rezip(source, target, change=lambda name, data: data, **options):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", **options) as new:
        new.comment = b"zipped again" * 200
        for name in reversed(old.namelist()):
            new.writestr("outer/" + name, change(name, old.read(name)))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_was_zipped_again_with_zip64(path, method, monkeypatch):
    torch.save(views(), path)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    rezip(path, again := path.with_name("é 1.safetensors"), compression=method)
    assert_same(sk.read(again), views())
    assert "ok" in shardkeep("verify", again).stdout


def test_a_big_endian_file(path):
    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<u4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    torch.save(state := {"w": counting(3), "z": torch.tensor([1 + 2j])}, path)
    rezip(path, path.with_name("big"), swap)
    assert_same(sk.read(path.with_name("big")), state)


def test_verify_checks_crcs(path):
    torch.save({"w": counting(1000)}, path)
    flip(path, path.read_bytes().index(counting(1000).numpy().tobytes()) + 2000)
    assert "CRC" in shardkeep("verify", path, status=1).stdout
    with pytest.raises(sk.CorruptError, match="CRC"):
        sk.diff(path, path)


def test_verify_checks_the_crcs_of_deflated_members(path):
    torch.save({"w": counting(1000)}, path)
    rezip(path, again := path.with_name("again"), compression=zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(again) as archive:
        (crc,) = (member.CRC for member in archive.infolist() if "/data/" in member.filename)
    flip(again, again.read_bytes().rindex(crc.to_bytes(4, "little")))
    assert "CRC" in shardkeep("verify", again, status=1).stdout


def test_files_that_are_no_checkpoint_say_why(path, tmp_path):
    def cut(**options):
        torch.save({"w": counting(1000)}, path, **options)
        path.write_bytes(path.read_bytes()[:3000])

    def zipped():
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model.pt", b"")

    cases = [
        (cut, "unfinished download"),
        (lambda: cut(**FORMS["legacy"]), "unfinished download"),
        (zipped, "unzip it"),
        (lambda: path.write_bytes(b""), "is empty"),
        (lambda: path.write_text("version https://git-lfs.example/spec/v1\n"), "Git LFS"),
        (lambda: path.write_bytes(pickle.dumps({})), "neither"),
    ]
    for make, words in cases:
        make()
        with pytest.raises(sk.Error, match=f"{path.name}.*{words}"):
            sk.read(path)


def test_a_pickle_that_unfolds_without_end_is_refused(path):
    loop, wide = [], [0]
    loop.append(loop)
    for _ in range(40):
        wide = [wide, wide]
    for value, words in (loop, "nested more than"), (wide, "unfolds into"):
        torch.save({"x": value}, path)
        with pytest.raises(sk.CorruptError, match=f"'x'.*{words}"):
            sk.read(path)


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_no_changed_byte_crashes_the_reader(path, form):
    torch.save({"w": counting(2, 2).T, "v": VALUES[0], "a": VALUES[10]}, path, **FORMS[form])
    original, refused = path.read_bytes(), 0
    for offset in range(len(original)):
        path.write_bytes(original)
        flip(path, offset)
        try:
            sk.read(path)
        except sk.Error as error:
            assert type(error) is not sk.Error, offset  # noqa: PT017
            refused += 1
    assert refused > 100


def test_a_hugging_face_folder_of_pickles(path):
    path.mkdir()
    weights = dict(mlp().state_dict())
    homes = {name: f"pytorch_model-0000{1 + i // 2}-of-00002.bin" for i, name in enumerate(weights)}
    for home in set(homes.values()):
        torch.save({k: v for k, v in weights.items() if homes[k] == home}, path / home)
    torch.save(fractions.Fraction(), path / "training_args.bin")
    with pytest.raises(sk.NotFoundError, match=r"pytorch_model\.bin\.index\.json"):
        sk.read(path)
    index = "\ufeff" + json.dumps({"weight_map": homes}, indent=1).replace("\n", "\r\n")
    (path / "pytorch_model.bin.index.json").write_text(index)
    sk.load(model := mlp(1), f"{path}/")
    assert_same(dict(model.state_dict()), weights)
    (path / homes["2.bias"]).unlink()
    with pytest.raises(sk.CorruptError, match=r"00002-of-00002\.bin' is missing"):
        sk.read(path)


def save_by_rank(folder):
    rank, grid = dist.get_rank(), mesh(2, 2)
    layouts = {
        "rows": (mesh(4), [Shard(0)]),
        "hybrid": (grid, [Replicate(), Shard(1)]),
        "both": (grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        "inner": (grid["inner"], [Shard(0)]),
    }
    state = {k: distribute_tensor(counting(8, 3), *layout) for k, layout in layouts.items()}
    state["uneven"] = distribute_tensor(counting(5), mesh(4), [Shard(0)])
    state["old"] = sharded_tensor.zeros(ChunkShardingSpec(0, ["rank:3/cpu", "rank:1/cpu"]), 8, 3)
    sk.scatter({"old": state["old"]}, {"old": counting(8, 3)})
    folder.mkdir(exist_ok=True)
    torch.save(state | {"buffer": counting(2)}, folder / f"model_world_size_4_rank_{rank}.pt")
    own = {"seed": rank, "flat": counting(3) + rank, "odd": counting(rank)}
    own["staged"] = distribute_tensor(
        counting(4) + rank // 2, grid["inner"], [Shard(0)], src_data_rank=None
    )
    own["best"] = {"loss": 1} if rank else None
    torch.save(own, folder / f"extra_state_world_size_4_rank_{rank}.pt")
    torch.save(state, folder.parent / f"rank_{rank}-world_4.pt")


def load_own(folder):
    state = {"seed": None, "flat": torch.zeros(3)}
    sk.load(state, folder, prefix="extra_state")
    return state["seed"], state["flat"][0].item()


def test_one_file_for_each_rank(jobs, path):
    jobs(4).run(save_by_rank, path)
    wanted = dict.fromkeys(("rows", "hybrid", "both", "inner", "old"), counting(8, 3))
    wanted["uneven"] = counting(5)
    assert_same(sk.read(path.parent), wanted)
    assert_same(sk.read(path / "model_world_size_4_rank_2.pt"), wanted | {"buffer": counting(2)})
    assert jobs(4).run(load_own, path) == [(rank, rank) for rank in range(4)]
    with pytest.raises(sk.MismatchError, match=r"different contents under 'extra_state\.flat'"):
        sk.read(path)
    with pytest.warns(sk.CheckpointWarning, match=r"'extra_state\.seed', 'extra_state\.flat'"):
        extra = sk.read(path, on_differing="first")["extra_state"]
    assert [type(extra[key]) for key in ("odd", "staged", "best")] == [sk.Opaque, sk.Opaque, dict]

    (path.parent / "rank_2-world_4.pt").rename(alone := path.parent / "alone.pt")
    with pytest.raises(sk.CorruptError, match=r"rank_2-world_4\.pt' is missing"):
        sk.read(path.parent)
    with pytest.raises(sk.CorruptError, match="one rank's shards"):
        sk.read(alone)


def save_fsdp2_over_tensor_parallel(folder, rows):
    grid = mesh(2, 2)
    model = torch.nn.Linear(3, rows, bias=False)
    model.weight.data = counting(rows, 3)
    parallelize_module(model, grid["inner"], ColwiseParallel())
    fully_shard(model, mesh=grid["outer"])
    torch.save(model.state_dict(), folder / f"rank_{dist.get_rank()}-world_4.pt")


@pytest.mark.parametrize("rows", [5, 8, 9, 10, 11, 13])
def test_uneven_shards_of_fsdp2_over_tensor_parallel(jobs, tmp_path, rows):
    jobs(4).run(save_fsdp2_over_tensor_parallel, tmp_path, rows)
    assert_same(sk.read(tmp_path)["weight"], counting(rows, 3))


@pytest.mark.parametrize("form", ["zip", "legacy", "no CRCs"])
def test_copies_differ_only_if_their_elements_do(tmp_path, form):
    def save(make):
        torch.serialization.set_crc32_options(form != "no CRCs")
        try:
            for rank in range(3):
                torch.save(make(rank), tmp_path / f"rank_{rank}-world_3.pt", **FORMS.get(form, {}))
        finally:
            torch.serialization.set_crc32_options(True)

    def equal(rank):
        return {
            "whole": counting(1100, 1000),
            "other rest": torch.cat([counting(4), torch.full((2,), rank)])[:4],
            "other place": torch.cat([torch.zeros(rank), counting(4)])[rank:],
            "other strides": counting(3, 2).T.contiguous().T if rank else counting(3, 2),
        }

    def last_element_differs(rank):
        state = equal(rank)
        state["whole"][-1, -1] = rank // 2
        state["other rest"][-1] = rank // 2
        return state

    save(equal)
    assert_same(sk.read(tmp_path), equal(0))
    save(last_element_differs)
    with pytest.raises(sk.MismatchError, match="under 'whole', 'other rest', so"):
        sk.read(tmp_path)


def test_each_ranks_generators_are_no_shards(path):
    path.mkdir()
    torch.save({"w": counting(2)}, path / "pytorch_model.bin")
    states = [torch.Generator().manual_seed(rank).get_state() for rank in range(2)]
    for rank, state in enumerate(states):
        torch.save({"cpu": state}, path / f"rng_state_{rank}.pth")
    with pytest.warns(sk.CheckpointWarning, match=r"'rng_state\.cpu'"):
        assert_same(sk.read(path)["rng_state"]["cpu"], states[0])


def test_ranks_with_leading_zeros(tmp_path):
    for rank in range(11):
        torch.save({rank: io.BytesIO(bytes([rank]))}, tmp_path / f"rank_{rank:02}-world_11.pt")
    state = sk.read(tmp_path / "rank_10-world_11.pt")
    assert [stream.read()[0] for stream in state.values()] == list(range(11))


def test_training_goes_on_from_an_initial_file(path):
    model = mlp()
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict(), "epoch": 3}, path)
    state = {"model": (new := mlp(1)), "optim": torch.optim.Adam(new.parameters()), "epoch": 0}
    assert sk.Checkpointer(path.with_name("run")).resume(state, initial=path).source == "initial"
    assert state["epoch"] == 3
    assert_same(state["optim"].state_dict(), optimizer.state_dict())
