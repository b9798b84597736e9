"""`inspect`, `verify` and `diff` tell what numbers a checkpoint holds, as torch would."""

import json
import math

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import counting, warns_on_rank_0
from helpers import SHARDKEEP, flip, mpirun, shardkeep
from ranks import on_ranks
from setups import mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk

pytestmark = [
    pytest.mark.filterwarnings("ignore:ComplexHalf"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu"""


def by_torch(tensor):
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).flatten()
    nan, finite = wide.isnan().sum().item(), wide[wide.isfinite()]
    finite = finite.abs() if finite.is_complex() else finite
    numbers = [f().item() if len(finite) else None for f in (finite.min, finite.max, finite.mean)]
    wanted = *numbers, finite.norm().item(), nan, len(wide) - len(finite) - nan
    return pytest.approx(wanted, rel=1e-10, abs=1e-12)


def stats_in(path, **options):
    return {info.key: info.stats for info in sk.inspect(path, stats=True, **options) if info.stats}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_agrees_with_torch(path, name):
    dtype = getattr(torch, name)
    bits = torch.randint(256, (70_001 * 16,), dtype=torch.uint8, generator=torch.manual_seed(1))
    state = {"tame": (noise(100_003).abs() * 9).to(dtype), "one": torch.ones(()).to(dtype)}
    # Random bits have every kind of number. Those of 64-bit floats would overflow any sum.
    if name not in ("bool", "float64", "complex128"):
        state["wild"] = bits.view(dtype)
    sk.save(state | {"none": torch.zeros(0, 3, dtype=dtype)}, path)
    got = stats_in(path)
    assert got.pop("none") == (None, None, None, 0, 0, 0)
    assert got == {key: by_torch(tensor) for key, tensor in state.items()}


def test_types_that_torch_cannot_compute_with(path):
    # The eight sizes of a float4 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    pairs = torch.tensor([0x10, 0x32, 0x54, 0xF6], dtype=torch.uint8)
    sk.save(
        {"pairs": pairs.view(torch.float4_e2m1fn_x2), "bits": pairs.clone().view(torch.bits8)}, path
    )
    assert stats_in(path) == {"pairs": by_torch(torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, -6]))}


@pytest.mark.parametrize("position", [0, 17, 2_999_999, 3_000_002])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_one_nan_or_inf_is_found_anywhere(path, dtype, position):
    state = {name: noise(3_000_003).to(dtype) for name in ("nan", "inf", "-inf")}
    for name, tensor in state.items():
        tensor[position] = float(name)
    sk.save(state | {"fine": noise(9)}, path)
    assert sk.verify(path).non_finite == {}
    wanted = {key: by_torch(tensor) for key, tensor in state.items()}
    assert sk.verify(path, finite=True, memory=8 << 20).non_finite == wanted


@pytest.mark.parametrize("tool", ["torch", "legacy", "safetensors", "dcp"])
def test_other_tools_files(path, tool):
    base = noise(1500, 1001)
    state = {"odd": torch.ones(3, dtype=torch.uint8), "w": base, "half": noise(77).half()}
    if tool == "safetensors":
        safetensors.torch.save_file(state, path)
    elif tool == "dcp":
        dcp.save(state, checkpoint_id=path)
    else:
        state |= {"turned": base.t(), "rows": base[5:900], "stepped": base[:, ::3]}
        torch.save(state, path, _use_new_zipfile_serialization=tool == "torch")
    assert stats_in(path) == {key: by_torch(tensor) for key, tensor in state.items()}
    assert sk.verify(path, finite=True).non_finite == {}


@on_ranks(3)
def test_ranks_share_shards_copies_and_their_own_values(path):
    rank, whole = dist.get_rank(), noise(1001, 700)
    columns = distribute_tensor(whole, mesh(3), [Shard(1)])
    state = {"w": columns, "tied": columns, "differs": counting(4) / (2 - rank)}
    with warns_on_rank_0("differs"):
        sk.save(state | {"own": sk.PerRank({"t": counting(3) + rank, "n": 1})}, path)
    done = []
    infos = sk.inspect(path, stats=True, group=None, on_progress=lambda *two: done.append(two))
    got = {info.key: info for info in infos}
    assert got["w"].stats == got["tied"].stats == by_torch(whole)
    assert got["own"].parts == {f"own[rank {r}].t": by_torch(counting(3) + r) for r in range(3)}
    assert got["differs"].parts["differs[rank 1]"] == by_torch(counting(4))
    assert (got["differs"].stats.nan, got["differs"].stats.inf) == (1, 3)
    assert done[-1][0] == done[-1][1] < whole.nbytes / 2
    assert list(sk.verify(path, finite=True).non_finite) == ["differs[rank 2]"]


@pytest.fixture
def layers(path):
    model = {f"layers.{i}.{kind}": counting(4) + i for i in range(50) for kind in ("w", "b")}
    model["layers.7.b"][1] = math.nan
    model["head"] = model["embed"] = counting(256)
    sk.save({"model": model, "optim": {"lr": 0.5}, "step": 3, "step.x": {"y": 1}}, path)
    return path


def test_keys_and_depth(layers):
    def rows(*flags):
        return [
            " ".join(row.split())
            for row in shardkeep("inspect", layers, *flags).stdout.splitlines()[1:]
        ]

    assert rows("--depth", 1) == [
        "├─ model 102 tensors 2.6 KiB",
        "├─ optim 1 value",
        "├─ step 3",
        "└─ step 1 value",
    ]
    assert rows("--depth", 2, "--keys", "model", "--stats")[:2] == [
        "└─ model 102 tensors 2.6 KiB min 0 max 255 mean 65.7 norm 2432 1 NaN",
        "├─ layers 100 tensors 1.6 KiB min 0 max 52 mean 26.05 norm 595.1 1 NaN",
    ]
    assert rows("--keys", "*.4?.b", "--keys", "optim.lr")[:2] == [
        "├─ model 10 tensors 160 B",
        "│ ├─ layers.40.b float32 [4] 16 B whole, from rank 0",
    ]
    assert (
        "no key matches 'bias'" in shardkeep("inspect", layers, "--keys", "bias", status=2).stderr
    )
    assert "depth" in shardkeep("inspect", layers, "--depth", 0, status=2).stderr
    groups = [(info.key, info.kind, info.bytes) for info in sk.inspect(layers, ["model"], depth=2)]
    assert groups[:2] == [("model.layers", "group", 1600), ("model.head", "tensor", 1024)]


@pytest.mark.mpi
def test_the_json_of_stats_under_mpirun(layers):
    printed = mpirun(3, SHARDKEEP, "inspect", layers, "--stats", "--json", "--keys", "*.7").stdout
    w, b = (entry["stats"] for entry in json.loads(printed)["entries"])
    assert w == {"min": 7, "max": 10, "mean": 8.5, "norm": math.sqrt(294), "nan": 0, "inf": 0}
    assert b["nan"] == 1


def test_verify_finds_the_step_at_which_a_run_diverged(path):
    with sk.Checkpointer(path) as run:
        for step in range(1, 5):
            run.save({"w": torch.tensor([1.0, 4 - step]).log()}, step)
    names = [info.name for info in sk.list_checkpoints(path)]
    assert shardkeep("verify", path, "--all").stdout.count(": ok, ") == 5
    lines = shardkeep("verify", path, "--all", "--finite", status=1).stdout.splitlines()
    assert lines[3] == "w: 0 NaN, 1 inf"
    assert lines[4].startswith(f"{path / names[3]}: NOT FINITE")

    flip(next((path / names[0]).glob("*.shard")), 0)
    flip(path / names[1] / "index.pb", 0)
    report = sk.verify(path, all=True)
    assert [len(report.checkpoints[name].damage) for name in names] == [1, 1, 0, 0]
    printed = json.loads(shardkeep("verify", path, "--all", "--json", status=1).stdout)
    assert [one["ok"] for one in printed["checkpoints"]] == [False, False, True, True]
    assert printed["damage"] == report.damage
    with pytest.raises(sk.NotFoundError, match="no run folder"):
        sk.verify(path / names[3], all=True)


def test_distances_agree_with_torch_and_are_sorted(tmp_path):
    first = {key: noise(700_001, seed=i) for i, key in enumerate(("near", "far", "cast", "same"))}
    first |= {"z": torch.complex(noise(9), noise(9, seed=1)), "lost": counting(3), "n": 1}
    second = {key: value.clone() for key, value in first.items() if key != "n"} | {"n": 2}
    second["near"][600_000] += 1e-3
    second["far"] *= 3
    second["cast"] = second["cast"].bfloat16()
    second["z"] += 0.25j
    second["lost"][1] = math.nan
    for name, state in ("a", first), ("b", second):
        sk.save(state | {"twin": state["far"]}, tmp_path / name)
    report = sk.diff(tmp_path / "a", tmp_path / "b", stats=True, memory=8 << 20)
    assert [one.key for one in report.differences] == ["n", "lost", "far", "z", "cast", "near"]
    assert report.distances.pop("lost") == (math.inf, math.inf, [])
    for key, (largest, relative, tied) in report.distances.items():
        a, b = (state[key].to(torch.complex128) for state in (first, second))
        wanted = (a - b).abs().max().item(), ((a - b).norm() / a.norm()).item()
        assert (largest, relative) == pytest.approx(wanted, rel=1e-9)
        assert tied == (["twin"] if key == "far" else [])
    lines = shardkeep("diff", tmp_path / "a", tmp_path / "b", "--stats", status=1).stdout
    assert "far: relative 2, largest " in lines
    assert "first differs at [0] (tied: twin)" in lines
    printed = shardkeep("diff", tmp_path / "a", tmp_path / "b", "--stats", "--json", status=1)
    assert json.loads(printed.stdout)["differences"][1]["largest"] == "inf"


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        (torch.int64, 2**62, 2**62 + 1),
        (torch.int64, -(2**63), 2**63 - 1),
        (torch.uint64, 2**64 - 1, 2**64 - 4),
    ],
)
def test_huge_integers_are_subtracted_exactly(tmp_path, dtype, a, b):
    for name, seed in ("a", a), ("b", b):
        sk.save({"seed": torch.tensor([5, seed], dtype=dtype)}, tmp_path / name)
    largest, relative, _ = sk.diff(tmp_path / "a", tmp_path / "b", stats=True).distances["seed"]
    assert (largest, relative) == pytest.approx((abs(a - b), abs(a - b) / abs(a)), abs=0, rel=1e-9)


def test_a_tied_name_that_one_side_leaves_out_is_no_difference(tmp_path):
    weight = noise(8)
    sk.save({"embed": weight, "head": weight}, tmp_path / "a")
    for name in "embed", "head":
        safetensors.torch.save_file({name: weight}, tmp_path / name)
        report = sk.diff(tmp_path / "a", tmp_path / name, stats=True)
        assert report.differences == []
        assert report.ties[0].detail == f"only in the first, where it is tied to {name}"
        assert len(sk.diff(tmp_path / "a", tmp_path / name).differences) == 1


def test_a_depth_sizes_what_the_ranks_have_of_their_own(path):
    sk.save({"opt": sk.PerRank({"m": torch.ones(500_000)}), "w": torch.ones(3)}, path)
    assert [info.bytes for info in sk.inspect(path, depth=1)] == [2_000_000, 12]
    assert "1.9 MiB  per rank" in shardkeep("inspect", path, "--depth", 1).stdout
