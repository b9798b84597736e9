"""What export and convert write, as the stock readers see it."""

import argparse
import collections
import io
import json
import pathlib
import random
import tempfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting, mlp, train, warns_on_rank_0
from helpers import SHARDKEEP, mpirun, shardkeep
from ranks import on_ranks
from setups import SETUPS, llama, mesh, plain
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMATS = ["safetensors", "hf", "torch", "dcp"]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def options_for(format):
    hf = {"prefix": "", "assets": {"config.json": "{}"}}
    return {"format": format} | (hf if format == "hf" else {})


def stock_read(path, format):
    if format == "safetensors":
        return safetensors.torch.load_file(path)
    if format == "hf":
        files = map(safetensors.torch.load_file, path.glob("*.safetensors"))
        return {name: tensor for file in files for name, tensor in file.items()}
    if format == "dcp":
        dcp_to_torch_save(path, path := path.with_suffix(".whole"))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=True)


def tensors(spread=lambda tensor, *placements: tensor):
    """One is larger than a buffer, and than the least memory."""
    return {
        "rows": spread(counting(5, 3), Shard(0), Shard(0)),
        "odd.bytes": spread(counting(3, dtype=torch.int8), Replicate(), Replicate()),
        "columns": spread(counting(1100, 2101), Shard(1), Shard(0)),
        "wide": spread(counting(7, dtype=torch.float64), Replicate(), Shard(0)),
        "turned": counting(4, 5).T,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "clé": counting(3).bool(),
    }


@pytest.mark.parametrize("format", FORMATS)
@on_ranks(4)
def test_shards_are_written_whole(path, format):
    state = tensors(lambda tensor, *placements: distribute_tensor(tensor, mesh(2, 2), placements))
    if dist.get_rank() == 1:
        state["only"] = counting(2)
    report = sk.export(state, path, memory=8 << 20, **options_for(format))
    assert report.path == str(path)
    assert report.bytes_written > 0 or (format != "dcp" and dist.get_rank() > 0)
    if dist.get_rank() == 0:
        assert_same(stock_read(path, format), wanted := tensors() | {"only": counting(2)})
        assert_same(sk.read(path), wanted)
        shardkeep("verify", path)


def save_tensors(path):
    state = tensors(lambda tensor, *placements: distribute_tensor(tensor, mesh(2, 2), placements))
    sk.save(state, path)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.mpi
def test_the_command_converts_on_any_ranks(jobs, path, tmp_path, format):
    jobs(4).run(save_tensors, path)
    options = ["--to", format, "--memory", "8M", *["--max-file-size", "100"] * (format == "hf")]
    shardkeep("convert", path, tmp_path / "one", *options)
    mpirun(3, SHARDKEEP, "convert", path, tmp_path / "three", *options)
    for result in tmp_path / "one", tmp_path / "three":
        assert_same(stock_read(result, format), tensors())
        shardkeep("diff", path, result)


@pytest.mark.parametrize("format", FORMATS)
def test_every_dtype_that_the_format_has(path, format):
    names = (
        "bool uint8 uint16 uint32 uint64 int16 bfloat16 complex64 float8_e4m3fn float4_e2m1fn_x2"
    )
    names += " complex128" * (format in ("torch", "dcp"))
    data = counting(2, 16, dtype=torch.uint8) % 2
    state = {name: data.clone().view(getattr(torch, name)) for name in names.split()}
    sk.export(state, path, **options_for(format))
    for name, got in stock_read(path, format).items():
        assert (got.dtype, got.shape) == (state[name].dtype, state.pop(name).shape)
        assert got.data_ptr() % got.element_size() == 0
        assert_same(got.view(torch.uint8), data)
    assert not state


def test_the_format_follows_the_extension(tmp_path):
    sk.export({"w": counting(2)}, tmp_path / "a.safetensors")
    shardkeep("convert", tmp_path / "a.safetensors", tmp_path / "b.pt")
    sk.convert(tmp_path / "b.pt", tmp_path / "c")
    found = [
        json.loads(shardkeep("inspect", p, "--json").stdout) for p in sorted(tmp_path.iterdir())
    ]
    assert [listing["format"] for listing in found] == ["safetensors", "torch", "native"]


KEPT = [
    [None, True, 255, 256, -1, 2**31, -(2**63), 2**63, -(2**200), 2**2030, 0.1, "é€", (), []],
    [b"", b"\xff\0\x80", bytearray(b"\x80"), 1j, {1}, {(1, 2): 3}],
    (collections.Counter({5: 1}), collections.OrderedDict(b=1, a=2), {2: {"x": 1}}),
    (torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)),
    random.Random(1).getstate(),
]
CHANGED = [
    (frozenset({2}), (2,)),
    (collections.deque([1], 4), [1]),
    (collections.defaultdict(int, a=1), {"a": 1}),
    (argparse.Namespace(out=pathlib.Path("/a/b")), {"out": "/a/b"}),
    (io.BytesIO(b"x"), b"x"),
    (np.arange(-2, 2, dtype="i2").reshape(2, 2), [[-2, -1], [0, 1]]),
    (np.array([2**64 - 1], dtype="u8"), [2**64 - 1]),
    (np.float32(1.5), 1.5),
    (range(3), ("range", 0, 3, 1)),
    (2**2040, str(2**2040)),
]


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_plain_values_load_with_weights_only(path, format):
    sk.export({f"v{i}": value for i, value in enumerate(KEPT)}, path, format=format)
    if format == "torch":
        assert repr(list(stock_read(path, format).values())) == repr(KEPT)
    with pytest.warns(sk.CheckpointWarning, match="written as plain lists.*'all'"):
        sk.export({"all": tuple(old for old, _ in CHANGED)}, path, format=format, overwrite=True)
    assert repr(stock_read(path, format)["all"]) == repr(tuple(new for _, new in CHANGED))


def test_a_tree_keeps_its_keys_and_ties(path):
    tied = counting(3)
    state = {
        "a.b": tied,
        "a": {"b": tied, 25: counting(1), "25": {}},
        "l": [(counting(2), 1), None],
    }
    sk.export(state, path, format="torch")
    got = stock_read(path, "torch")
    assert repr(got) == repr(state)
    assert got["a.b"].data_ptr() == got["a"]["b"].data_ptr()
    for format in "safetensors", "hf", "dcp":
        with pytest.raises(sk.ArgumentError, match=r"both be named 'a\.b'"):
            sk.export(state, path.with_name("flat"), **options_for(format))
    assert list(path.parent.iterdir()) == [path]


def test_safetensors_has_each_tied_name_and_no_values(path):
    with pytest.warns(sk.CheckpointWarning, match="left out: 'step'"):
        sk.export({"a": (tied := counting(3)), "b": tied, "step": 1}, path, format="safetensors")
    assert_same(stock_read(path, "safetensors"), {"a": tied, "b": tied})


@on_ranks(2)
def test_what_differs_between_ranks(path):
    rank = dist.get_rank()
    own = sk.PerRank({"at": rank, "t": counting(2 + rank)})
    state = {"mean": counting(2) + rank, "own": own}
    with pytest.raises(sk.MismatchError, match=r"'mean'.*on_differing"):
        sk.export(state, path, format="torch")
    with warns_on_rank_0("different contents under 'mean'"):
        report = sk.export(state, path, format="torch", on_differing="first")
    assert report.differing == ["mean"]
    by_rank = {r: {"at": r, "t": counting(2 + r)} for r in range(2)}
    assert_same(stock_read(path, "torch"), {"mean": counting(2), "own": by_rank})
    sk.load(state := {"own": sk.PerRank({"at": -1, "t": torch.zeros(2 + rank)})}, path)
    assert_same(state["own"].value, by_rank[rank])


def test_choosing_renaming_and_casting(path, tmp_path):
    model = {
        "a": {"w": counting(3) / 7, "n": counting(2).long()},
        "b": counting(2),
        "c": counting(1),
    }
    sk.save({"model": model, "optim": {"state": {"w": {"step": torch.tensor(1001.0)}}}}, path)
    words = ["--prefix", "model", "--rename", "a=x.y", "--drop", "c*", "--dtype", "bf16"]
    for name in "out.safetensors", "native":
        shardkeep("convert", path, tmp_path / name, *words)
    wanted = {
        "x.y.w": model["a"]["w"].bfloat16(),
        "x.y.n": model["a"]["n"],
        "b": counting(2).bfloat16(),
    }
    assert_same(stock_read(tmp_path / "out.safetensors", "safetensors"), wanted)
    shardkeep("diff", tmp_path / "out.safetensors", tmp_path / "native")
    sk.convert(path, tmp_path / "optim.pt", parts=["optim"], dtype=torch.bfloat16)
    assert_same(sk.read(tmp_path / "optim.pt"), sk.read(path, ["optim"]))


@pytest.mark.parametrize("before", FLOATS)
def test_casts_give_the_bits_that_torch_does(path, before):
    generator = torch.Generator().manual_seed(0)
    # Every number of 16 bits, and the midpoints between them with their neighbours.
    short = torch.arange(1 << 16).to(torch.int16)
    exact = torch.cat([short.view(kind).float() for kind in FLOATS[:2]])
    bits = ((exact[1:] + exact[:-1]) / 2).view(torch.int32)
    noise = torch.randint(0, 256, (1 << 19,), dtype=torch.uint8, generator=generator).view(before)
    near = [(bits + step).view(torch.float32) for step in (-1, 0, 1)]
    numbers = torch.cat([part.to(before) for part in (exact, noise, *near)])
    for after in FLOATS:
        fitting = numbers[numbers.to(after).isinf() == numbers.isinf()]
        sk.export({"n": fitting}, path, format="safetensors", dtype=after, overwrite=True)
        got, wanted = sk.read(path)["n"], fitting.to(after)
        assert torch.equal(got.isnan(), nan := wanted.isnan())
        assert torch.equal(got[~nan].view(torch.uint8), wanted[~nan].view(torch.uint8))


def test_a_cast_that_overflows_is_refused(tmp_path):
    sk.export({"w": torch.tensor([65504.0, torch.inf])}, tmp_path / "a.pt", dtype="float16")
    with pytest.raises(sk.MismatchError, match=r"'w'.*too large for float16"):
        sk.export({"w": torch.tensor([65520.0])}, tmp_path / "b.pt", dtype="float16")
    assert not (tmp_path / "b.pt").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8}, "must be float16"),
        ({"dtype": "wide"}, "a dtype of torch"),
        ({"format": "onnx"}, "one of"),
        ({"format": "native"}, "Use Save"),
        ({"rename": {"typo": "x"}}, "'typo'"),
        ({"parts": ["typo"]}, "'typo'"),
        ({"drop": ["*"]}, "nothing to write"),
        ({"rename": {"a": "b.x"}}, "one tree"),
        ({"format": "torch", "assets": {"a.json": ""}}, "cannot be given"),
        ({"assets": {"../a.json": ""}}, "plain file name"),
        ({"assets": {"model.safetensors": ""}}, "not that of weights"),
        ({"assets": "no such folder"}, "no such folder"),
        ({"max_file_size": 0}, "positive"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(path, options, message):
    with pytest.raises(sk.ArgumentError, match=message):
        sk.export({"a": counting(2), "b": counting(2)}, path, **options)
    assert not list(path.parent.iterdir())


def test_an_optimizer_goes_back_into_stock_pytorch(path):
    def make(seed):
        model = mlp(seed, 5)
        model[2] = torch.nn.Linear(5, 5)
        model[2].weight = model[0].weight
        groups = [
            {"params": [model[0].weight]},
            {"params": [model[0].bias, model[2].bias], "lr": 1},
        ]
        return model, torch.optim.AdamW(groups, lr=0.1 + seed)

    train(*(old := make(0)), steps=2)
    sk.export({"model": old[0], "optim": old[1]}, path, format="torch")
    new, saved = make(1), torch.load(path, weights_only=True)
    new[0].load_state_dict(saved["model"])
    new[1].load_state_dict(saved["optim"])
    assert_same(new[1].state_dict(), old[1].state_dict())
    sk.load({"model": (own := make(2))[0], "optim": own[1]}, path)
    assert_same(own[1].state_dict(), old[1].state_dict())


def export_trainer(path):
    trainer = SETUPS["fsdp2_tensor_parallel"](llama(0))
    trainer.step(0)
    sk.export(trainer.state, path, format="dcp")


def go_on_with_dcp(path):
    trainer = SETUPS["fsdp2"](llama(1))
    model, optim = get_state_dict(trainer.model, trainer.optimizer)
    dcp.load({"model": model, "optim": optim, "scheduler": trainer.scheduler}, checkpoint_id=path)
    set_state_dict(trainer.model, trainer.optimizer, model_state_dict=model, optim_state_dict=optim)
    return [trainer.step(number) for number in (1, 2, 3)]


def test_a_run_goes_on_under_dcp(jobs, path):
    jobs(4).run(export_trainer, path)
    whole = plain(llama(0))
    wanted = [whole.step(number) for number in range(4)][1:]
    losses = torch.tensor(jobs(3).run(go_on_with_dcp, path), dtype=torch.float64).mean(0)
    assert losses.tolist() == pytest.approx(wanted, rel=2e-6)


def test_dcp_finds_the_parts_of_plain_values(path, tmp_path):
    def make(n):
        return {"groups": [{"lr": n, "betas": (n, n)}, n], "at": collections.Counter({5: n})}

    sk.save(make(1), native := tmp_path / "native")
    sk.convert(native, path, format="dcp", world_size=2)
    dcp.load(state := make(0), checkpoint_id=path)
    assert state["groups"] == make(1)["groups"]
    shardkeep("diff", native, path)
    sk.save(make(2), native, overwrite=True)
    assert "only in" in shardkeep("diff", native, path, status=1).stdout


def test_more_tensors_than_a_plain_zip_can_list(path):
    sk.export({"all": list(counting(66_000, 1))}, path, format="torch")
    assert_same(torch.cat(stock_read(path, "torch")["all"]), counting(66_000))


def test_a_tensor_of_over_4_gib(path):
    state = {"large": counting(1 << 10).expand((1 << 20) + 1, -1), "after": counting(3)}
    sk.export(state, path, format="torch")
    got = torch.load(path, weights_only=True, mmap=True)
    assert_same([got["large"][-1], got["after"]], [counting(1 << 10), counting(3)])
    shardkeep("verify", path)
    path.unlink()


def test_an_optimizer_that_is_given_twice_is_whole_under_both_names(path):
    train(model := mlp(), optimizer := torch.optim.AdamW(model.parameters()))
    sk.export({"model": model, "a": optimizer, "b": optimizer}, path, format="torch")
    saved = torch.load(path, weights_only=True)
    assert len(saved["a"]["state"]) == 4
    assert_same(saved["b"], saved["a"])


def test_a_conversion_waits_for_the_save_of_its_source(path, tmp_path):
    sk.async_save({"w": counting(1 << 22)}, path)
    sk.convert(path, tmp_path / "m.pt")
    assert not sk.diff(path, tmp_path / "m.pt").differences


@pytest.mark.parametrize("format", [*FORMATS, "native"])
def test_a_file_system_in_memory(format):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = pathlib.Path(folder) / "c"
        if format == "native":
            sk.save(tensors(), path)
        else:
            sk.export(tensors(), path, **options_for(format))
        assert_same(sk.read(path) if format == "native" else stock_read(path, format), tensors())
