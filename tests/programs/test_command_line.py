"""The shardkeep command does what docs/command-line.md says."""

import contextlib
import json
import os
import pty
import re
import resource
import shutil
import struct

import numpy as np
import pytest
from format_reader import Checkpoint, checksum, read
from helpers import JOB, contents, counting, flip, mpirun, pieces, shardkeep
from safetensors.numpy import save_file

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    path = tmp_path_factory.mktemp("command_line") / "zoo"
    mpirun(4, JOB, "zoo", path)
    return path


@pytest.fixture
def copy(zoo, tmp_path):
    return shutil.copytree(zoo, tmp_path / "copy")


def saved(path, tensors):
    save_file(tensors, path)
    return path


def test_inspect_prints_a_tree(zoo):
    first, *lines = re.sub(" +", " ", shardkeep("inspect", zoo).stdout).splitlines()
    assert "checkpoint of 4 ranks, 15 tensors (4.3 MiB) and 9 values in 4 files" in first
    assert lines[:3] == [
        "├─ rows float32 [6, 3] 72 B Shard(0) x 4",
        "├─ tied float32 [6, 3] 72 B tied to rows",
        "├─ blocks float32 [5, 7] 140 B dp: Shard(0) x 2, tp: Shard(1) x 2",
    ]
    assert "├─ differs float32 [1] 4 B 4 copies that differ, from ranks 0-3" in lines
    assert "├─ cursor per rank: ranks 0-3" in lines
    assert any("{25: 'number', '25': 'text', 'a.b': None," in line for line in lines)
    assert lines[-2:] == ["└─ stage", r" └─ \x1b[31mlast float32 [1] 4 B whole, from rank 3"]


def test_inspect_reads_no_tensor_data(zoo, copy):
    for shard in copy.glob("*.shard"):
        flip(shard, 500_000)
    assert shardkeep("inspect", copy, "--json").stdout == shardkeep("inspect", zoo, "--json").stdout


def test_inspect_json(zoo):
    listing = json.loads(shardkeep("inspect", zoo, "--json").stdout)
    assert (listing["format"], listing["world_size"]) == ("native", 4)
    assert listing["files"] == [
        {"name": path.name, "bytes": path.stat().st_size} for path in sorted(zoo.glob("*.shard"))
    ]
    entries = {tuple(entry["path"]): entry for entry in listing["entries"]}
    assert entries["rows",] == {
        "key": "rows",
        "path": ["rows"],
        "kind": "tensor",
        "dtype": "float32",
        "shape": [6, 3],
        "bytes": 72,
        "layout": "Shard(0) x 4",
        "copies": 1,
    }
    assert entries["tied",]["tied_to"] == "rows"
    assert entries["differs",]["copies"] == 4
    assert (entries["own",]["kind"], entries["own",]["keys"]) == ("per_rank", [0, 0, 1, 1])
    assert entries["list", 1, 0]["key"] == "list.1.0"
    assert {path[-1]: e["value"] for path, e in entries.items() if path[0] == "values"} == {
        25: "number",
        "25": "text",
        "a.b": None,
        "big": "-123456789012345678901234",
        "bytes": r"b'\x00\xff'",
        "nested": [{"x": 1.5}, [True], {}],
    }


def test_inspect_draws_a_map(zoo):
    assert shardkeep("inspect", zoo, "--map", "blocks").stdout.splitlines() == [
        "blocks: float32 [5, 7], 140 B, dp: Shard(0) x 2, tp: Shard(1) x 2",
        "        0:4      4:7",
        "      ┌────────┬────────┐",
        "  0:3 │ rank 0 │ rank 1 │",
        "      ├────────┼────────┤",
        "  3:5 │ rank 2 │ rank 3 │",
        "      └────────┴────────┘",
        "  rank 0: [0:3, 0:4], 48 B",
        "  rank 1: [0:3, 4:7], 36 B",
        "  rank 2: [3:5, 0:4], 32 B",
        "  rank 3: [3:5, 4:7], 24 B",
    ]


@pytest.mark.parametrize("key", ["strided", "hybrid", "flat", "scalar"])
def test_a_map_shows_the_pieces_that_are_stored(zoo, key):
    stored = sorted(
        (rank, [indices.start for indices in box], [len(indices) for indices in box])
        for rank, box in pieces(Checkpoint(zoo), key)
    )
    listed = json.loads(shardkeep("inspect", zoo, "--map", key, "--json").stdout)["pieces"]
    assert sorted((piece["rank"], piece["offset"], piece["shape"]) for piece in listed) == stored
    drawn = shardkeep("inspect", zoo, "--map", key).stdout
    assert all(f"rank {rank}" in drawn for rank, _, _ in stored)


def test_verify_passes_a_sound_checkpoint(zoo):
    result = shardkeep("verify", zoo, "--threads", 1, "--memory", "8MiB")
    assert (result.stdout, result.stderr) == (f"{zoo}: ok, 4 files, 4.3 MiB\n", "")


def test_verify_reports_each_damaged_file(copy):
    shards = sorted(copy.glob("*.shard"))
    flip(shards[0], 500_000)
    shards[2].unlink()
    os.truncate(shards[3], 100)
    flipped, missing, short, summary = shardkeep("verify", copy, status=1).stdout.splitlines()
    assert re.search(f"{shards[0].name}' is damaged: the checksum .* in 'hybrid'$", flipped)
    assert f"{shards[2].name}' is missing" in missing
    assert f"{shards[3].name}' is damaged: it has 100 bytes" in short
    assert "DAMAGED" in summary


def test_verify_says_that_safetensors_has_no_checksums(tmp_path):
    assert "no checksums" in shardkeep("verify", saved(tmp_path / "a", {"w": GRID})).stdout


def test_damage_stops_diff_and_convert(zoo, copy, tmp_path):
    shard = min(copy.glob("*.shard"))
    flip(shard, 500_000)
    for command in ("diff", zoo, copy), ("convert", copy, tmp_path / "out"):
        assert f"{shard.name}' is damaged" in shardkeep(*command, status=1).stderr
    assert not list(tmp_path.glob("out/*"))


def test_a_newer_format_is_not_damage(copy):
    index = copy / "index.pb"
    # Append field 1, the format version, again: protobuf takes a field's last value.
    body = index.read_bytes()[:-9] + b"\x08\x03"
    index.write_bytes(body + struct.pack("<BQ", 0x79, checksum(body)))
    assert "version 3" in shardkeep("verify", copy, status=2).stderr


def test_diff_prints_a_line_for_each_difference(tmp_path):
    changed = GRID.copy()
    changed[1, 2] = changed[2, 0] = -1
    nan = np.array([np.nan], np.float32)
    a = dict(value=GRID, dtype=GRID, shape=GRID, left=GRID, nan=nan, zero=np.array([0.0]))
    b = dict(value=changed, dtype=GRID.view(np.int32), shape=GRID.reshape(4, 3), right=GRID)
    b |= dict(nan=nan, zero=np.array([-0.0]))
    result = shardkeep("diff", saved(tmp_path / "a", a), saved(tmp_path / "b", b), status=1)
    *lines, summary = result.stdout.splitlines()
    assert sorted(lines) == [
        "dtype: float32 [3, 4] in the first, int32 [3, 4] in the second",
        "left: only in the first",
        "right: only in the second",
        "shape: float32 [3, 4] in the first, float32 [4, 3] in the second",
        "value: first differs at [1, 2]",
        "zero: first differs at [0]",
    ]
    assert summary.startswith("6 differences")


def test_diff_matches_flat_keys_with_nested_ones(zoo, tmp_path):
    flat = saved(tmp_path / "flat", {"list.0": np.ones(1, "f4"), "list.1.1": np.ones(1, "f4")})
    lines = shardkeep("diff", zoo, flat, status=1).stdout.splitlines()
    assert [line for line in lines if line.startswith("list.") and "only in" not in line] == [
        "list.1.1: first differs at [0]"
    ]
    assert not any("only in the second" in line for line in lines)


def test_convert_keeps_the_world_size_by_default(zoo, tmp_path):
    assert shardkeep("convert", zoo, tmp_path, "--to", "native").stderr == ""
    assert Checkpoint(tmp_path).world_size == 4
    assert shardkeep("diff", zoo, tmp_path).stdout == "identical, 24 keys in common\n"


def test_convert_drops_copies_only_when_asked(zoo, tmp_path):
    refusal = shardkeep("convert", zoo, tmp_path, "--world-size", 2, status=2).stderr
    assert re.search("'differs'.*Sharded.*PerRank.*on.differing", refusal)
    assert not list(tmp_path.iterdir())
    result = shardkeep("convert", zoo, tmp_path, "--world-size", 2, "--on-differing", "first")
    assert re.search("warning: .*'differs'.*lowest rank", result.stderr)
    line, _ = shardkeep("diff", zoo, tmp_path, status=1).stdout.splitlines()
    assert line.startswith("differs: ")


def test_convert_replaces_only_when_asked(zoo, copy):
    command = "convert", copy, copy, "--world-size", 5, "--on-differing", "first"
    assert "overwrite" in shardkeep(*command, status=2).stderr
    assert contents(copy) == contents(zoo)
    shardkeep(*command, "--overwrite")
    checkpoint = Checkpoint(copy)
    assert (checkpoint.world_size, checkpoint.state()) == (5, read(zoo))
    assert sorted(contents(copy)) == [*checkpoint.names, "index.pb"]


def test_a_full_disk_leaves_the_checkpoint_whole(zoo, copy):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = shardkeep("convert", zoo, copy, "--overwrite", status=2, preexec_fn=limit)
    assert re.search(r"\.shard': File too large", result.stderr)
    assert contents(copy) == contents(zoo)


@pytest.mark.parametrize("command", ["verify", "diff", "convert"])
def test_progress_shows_only_on_a_terminal(zoo, tmp_path, command):
    rest = {"verify": [], "diff": [zoo], "convert": [tmp_path, "--overwrite"]}[command]
    piped = shardkeep(command, zoo, *rest)
    assert piped.stderr == ""
    assert "%" not in piped.stdout

    screen, terminal = pty.openpty()
    assert shardkeep(command, zoo, *rest, stderr=terminal).stdout == piped.stdout
    os.close(terminal)
    drawn = b""
    with contextlib.suppress(OSError):  # How a terminal reports the end.
        while more := os.read(screen, 4096):
            drawn += more
    os.close(screen)
    assert re.search(rb"\d+%", drawn)
    assert drawn.endswith(b"\r\x1b[K")


def test_control_characters_are_escaped(tmp_path):
    name, shown = "a\x1b[2J\n\x7fb", r"a\x1b[2J\x0a\x7fb"
    path, other = saved(tmp_path / name, {name: GRID}), saved(tmp_path / "other", {"w": GRID})
    for *command, status in [
        ("inspect", path, 0),
        ("inspect", path, "--map", name, 0),
        ("verify", path, 0),
        ("diff", path, other, 1),
        ("convert", path, tmp_path / f"{name}.out", 0),
        ("verify", tmp_path / f"{name}.absent", 2),
        ("inspect", other, "--map", name, 2),
        ("verify", other, name, 2),
    ]:
        result = shardkeep(*command, status=status)
        printed = result.stdout + result.stderr
        assert shown in printed, command
        assert not {"\x1b", "\x7f"} & set(printed), command
    assert json.loads(shardkeep("inspect", path, "--json").stdout)["entries"][0]["path"] == [name]


@pytest.mark.parametrize(
    ("name", "shown"),
    [("模型 é", "模型 é"), (os.fsdecode(b"a\xffb"), r"a\xffb")],
    ids=["utf8", "not"],
)
def test_non_ascii_paths(tmp_path, name, shown):
    source = saved(tmp_path / "größe", {"重み": GRID})
    shardkeep("convert", source.name, name, cwd=tmp_path)
    assert read(tmp_path / name) == {"重み": counting(3, 4)}
    first, line = shardkeep("inspect", name, cwd=tmp_path).stdout.splitlines()
    assert first.startswith(f"{shown}: ")
    assert "重み" in line


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "inspect verify diff convert"),
        ("inspect", "--json --map"),
        ("verify", "--threads --memory"),
        ("diff", "--threads --memory"),
        ("convert", "--to --world-size --overwrite --threads --memory"),
    ],
)
def test_help(command, words):
    assert set(words.split()) <= set(shardkeep(*command.split(), "--help").stdout.split())


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("", "inspect"),
        ("bogus", "bogus"),
        ("verify", "PATH is required"),
        ("verify zoo extra", "extra"),
        ("verify zoo --map w", "--map"),
        ("verify zoo --threads 0", "at least 1"),
        ("verify zoo --memory 1MiB", "at least 8"),
        ("verify zoo --memory lots", "--memory"),
        ("verify absent", "no checkpoint at 'absent'"),
        ("verify .", "no checkpoint in '.'"),
        ("diff zoo absent", "no checkpoint at 'absent'"),
        ("inspect zoo --map absent", "no tensor 'absent'"),
        ("inspect zoo --map cursor", "'cursor' is a per-rank value"),
        ("convert absent out", "no checkpoint at 'absent'"),
        ("convert zoo out --world-size 0", "world size"),
        ("convert zoo out --world-size many", "--world-size"),
        ("convert zoo out --to onnx", "onnx"),
        ("convert zoo zoo/index.pb/out", "zoo/index.pb"),
    ],
)
def test_bad_arguments(zoo, command, error):
    result = shardkeep(*command.split(), status=2, cwd=zoo.parent)
    assert result.stdout == ""
    assert error in result.stderr
    assert list(zoo.parent.iterdir()) == [zoo]
