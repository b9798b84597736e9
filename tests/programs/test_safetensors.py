"""Safetensors files and Hugging Face folders are read exactly, or refused with a reason."""

import json
import random
import struct

import numpy as np
import pytest
from format_reader import Checkpoint, Tensor, read
from helpers import JOB, mpirun, shardkeep
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"
DTYPES = {
    "U8": "uint8",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def noise(size):
    return random.Random(size).randbytes(size)


def row(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def pack(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def by_hand(*tensors):
    """The header, data and contents of (name, dtype, shape, size) tensors, with no padding."""
    header, data, expected = {}, b"", {}
    for name, dtype, shape, size in tensors:
        header[name] = row(dtype, shape, (len(data), len(data) + size))
        expected[name] = Tensor(DTYPES[dtype], shape, noise(size))
        data += expected[name].data
    return header, data, expected


def check_converts(source, out, expected, *options):
    shardkeep("convert", source, out, *options)
    assert read(out) == expected
    assert "identical" in shardkeep("diff", source, out).stdout
    shardkeep("verify", source)


@pytest.mark.parametrize("world_size", [1, 3])
def test_stock_files(tmp_path, world_size):
    types = "u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8"
    arrays = {
        f"layer.{code}": np.frombuffer(noise(35 * int(code[1])), code).reshape(7, 5)
        for code in types.split()
    }
    arrays |= {"mask": np.array([True, False]), "scalar": np.array(2.5), "empty": np.zeros((3, 0))}
    save_file(arrays, tmp_path / "any name", metadata={"format": "pt"})
    expected = {name: Tensor.of(array) for name, array in arrays.items()}
    check_converts(tmp_path / "any name", tmp_path / "out", expected, "--world-size", world_size)
    checkpoint = Checkpoint(tmp_path / "out")
    assert checkpoint.world_size == world_size
    assert len({rank for rank, _ in checkpoint.files}) == world_size


def test_unaligned_tensors(tmp_path):
    header, data, expected = by_hand(
        ("odd", "U8", (3,), 3),
        ("large", "F64", (1153, 1021), 1153 * 1021 * 8),
        ("scalar", "F32", (), 4),
        ("empty", "F16", (0, 4), 0),
        ("e4m3", "F8_E4M3", (2, 3), 6),
        ("brain", "BF16", (5, 3, 2), 60),
        ("e5m2", "F8_E5M2", (5,), 5),
    )
    text = json.dumps(header).encode()
    # The data starts on an even byte, so elements of "large" lie across every 4 KiB boundary.
    source = tmp_path / "source"
    source.write_bytes(pack(text + b" " * (len(text) % 2), data))
    check_converts(source, tmp_path / "whole", expected)
    check_converts(source, tmp_path / "rows", expected, "--world-size", 3, "--memory", "8MiB")
    for mode in ("auto", "exchange", "rank0"):
        mpirun(3, JOB, "reshard", source, tmp_path / mode, 1, mode)
        assert read(tmp_path / mode) == expected


@pytest.mark.parametrize(
    "write",
    [
        lambda header: json.dumps(header, separators=(",", ":")).encode(),
        lambda header: b" \n\t" + json.dumps(header, indent=2).encode() + b"   ",
        lambda header: dict(reversed(header.items())),
        lambda header: {name: fields | {"extra": [{}]} for name, fields in header.items()},
        lambda header: header | {"__metadata__": {"format": "pt"}},
        lambda header: header | {"__metadata__": None},
    ],
    ids=["compact", "whitespace", "reversed", "extra fields", "metadata", "null metadata"],
)
def test_ways_to_write_a_header(tmp_path, write):
    header, data, expected = by_hand(("a", "U8", (1,), 1), ('é"😀', "F32", (3,), 12))
    (tmp_path / "source").write_bytes(pack(write(header), data))
    check_converts(tmp_path / "source", tmp_path / "out", expected)


def test_a_file_without_tensors(tmp_path):
    (tmp_path / "source").write_bytes(pack({}))
    check_converts(tmp_path / "source", tmp_path / "out", {})


SOUND = pack({"w": row()}, bytes(8))
MALFORMED = {
    "gap": (
        pack({"a": row(), "w": row(offsets=(12, 20))}, bytes(20)),
        1,
        "a gap before tensor 'w'",
    ),
    "overlap": (
        pack({"a": row(), "w": row(offsets=(4, 12))}, bytes(12)),
        1,
        "an overlap before tensor 'w'",
    ),
    "trailing bytes": (SOUND + b"\0", 1, "bytes after the data"),
    "data cut short": (SOUND[:-1], 1, "ends within tensor 'w'"),
    "header cut short": (SOUND[:20], 1, "it has 20 bytes"),
    "length cut short": (SOUND[:5], 1, "too short"),
    "empty": (b"", 1, "too short"),
    "wrong size": (pack({"w": row(shape=(3,))}, bytes(8)), 1, "the 12 bytes of its shape"),
    "huge header length": (b"\xff" * 8 + SOUND[8:], 1, "header of 18446744073709551615"),
    "bad JSON": (pack(b'{"w": {"dtype"', bytes(8)), 1, "not valid JSON"),
    "no offsets": (
        pack({"w": {"dtype": "F32", "shape": [2]}}, bytes(8)),
        1,
        "'w': its data_offsets",
    ),
    "negative shape": (pack({"w": row(shape=(-1, -2))}, bytes(8)), 1, "'w': its shape"),
    "overflowing shape": (pack({"w": row(shape=(2**62 + 1, 2))}, bytes(8)), 1, "too large"),
    "unknown dtype": (pack({"w": row(dtype="F33")}, bytes(8)), 2, "F33"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_files(tmp_path, case):
    data, status, reason = MALFORMED[case]
    (tmp_path / "bad.safetensors").write_bytes(data)
    result = shardkeep("convert", "bad.safetensors", "out", status=status, cwd=tmp_path)
    assert "bad.safetensors'" in result.stderr
    assert reason in result.stderr
    assert not (tmp_path / "out").exists()


PARTS = {f"model-0000{i}-of-00002.safetensors": {f"h.{i}.w": np.arange(5.0) + i} for i in (1, 2)}
FIRST, SECOND = PARTS
WEIGHT_MAP = {key: name for name, arrays in PARTS.items() for key in arrays}
MODEL = {key: Tensor.of(array) for arrays in PARTS.values() for key, array in arrays.items()}


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    for name, arrays in PARTS.items():
        save_file(arrays, folder / name)
    write_index(folder, WEIGHT_MAP)
    return folder


@pytest.mark.parametrize("index", [INDEX, "diffusion_pytorch_model.safetensors.index.json"])
def test_a_folder_with_an_index(model, tmp_path, index):
    (model / INDEX).rename(model / index)
    save_file({"other": np.zeros(1)}, model / "unlisted.safetensors")
    check_converts(model, tmp_path / "out", MODEL)
    listing = json.loads(shardkeep("inspect", model, "--json").stdout)
    assert listing["format"] == "hf"
    assert [file["name"] for file in listing["files"]] == [FIRST, SECOND]


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors"])
def test_a_folder_with_one_file(tmp_path, name):
    save_file({"w": np.ones(2)}, tmp_path / name)
    check_converts(tmp_path, tmp_path / "out", {"w": Tensor.of(np.ones(2))})


def test_the_single_file_comes_before_the_index(model, tmp_path):
    save_file({"w": np.ones(2)}, model / "model.safetensors")
    check_converts(model, tmp_path / "out", {"w": Tensor.of(np.ones(2))})


def test_a_snapshot_in_the_hubs_cache(model, tmp_path):
    snapshot = tmp_path / "snapshots" / "0123abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(model.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    check_converts(snapshot, tmp_path / "out", MODEL)


def test_a_missing_shard(model):
    (model / SECOND).unlink()
    result = shardkeep("verify", model, status=1)
    assert f"{SECOND}' is missing" in result.stdout + result.stderr


def test_a_tensor_that_is_not_where_the_index_says(model):
    write_index(model, WEIGHT_MAP | {"h.3.w": FIRST})
    assert "'h.3.w'" in shardkeep("inspect", model, status=1).stderr


@pytest.mark.parametrize("lost", [[INDEX], [INDEX, SECOND]], ids=["index", "index and shard"])
def test_shards_without_their_index(model, lost):
    for name in lost:
        (model / name).unlink()
    assert "index" in shardkeep("inspect", ".", status=2, cwd=model).stderr


@pytest.mark.parametrize("prefix", ["..", "inner/../..", "{outside}"])
def test_an_index_cannot_lead_out_of_its_folder(model, tmp_path, prefix):
    (model / "inner").mkdir()
    (model / SECOND).rename(tmp_path / SECOND)
    name = f"{prefix.format(outside=tmp_path)}/{SECOND}"
    write_index(model, WEIGHT_MAP | {"h.2.w": name})
    error = shardkeep("inspect", model, status=1).stderr
    assert INDEX in error
    assert f"'h.2.w' in '{name}', which is not a file of its own folder" in error
