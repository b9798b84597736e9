"""Plain values and tensors, in one process."""

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import re
import time
import types
import uuid

import numpy as np
import pytest
import torch
from checks import assert_same, counting, files_up_to

import shardkeep as sk

VALUES = [
    None,
    True,
    -(2**63),
    2**64,
    pytest.param(-(7**9000), id="huge"),
    float("-inf"),
    -0.0,
    "é\0\ud800",
    b"\xff\0",
    (0, None, 1),
    (),
    {},
    [{"a": 1}, {25: [2], "25": (3,)}],
    {(1, 2): "pair", 0.5: "real", None: "none", True: "flag", 2**70: "wide"},
    {3, "a", (1,)},
    frozenset({1}),
    1 - 2j,
    bytearray(b"ab"),
    range(1, 9, 2),
    slice(1, None, 2),
    datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone(datetime.timedelta(hours=-5))),
    datetime.date(2020, 1, 2),
    datetime.time(3, 4),
    datetime.timedelta(days=-1, microseconds=7),
    decimal.Decimal("0.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=5),
    collections.OrderedDict(b=1, a=collections.OrderedDict(c=())),
    collections.OrderedDict(),
    collections.Counter({10: 1, 20: 2}),
    collections.defaultdict(list, a=[1]),
    collections.defaultdict(None),
    collections.deque([1, 2], maxlen=5),
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.zeros((0, 3)),
    np.array(["a", "bc"]),
    np.array([(1, 2.5)], dtype=[("n", "u1"), ("x", "f4")]),
    np.array(3.5),
    np.float64(0.1),
    np.uint8(200),
    np.bool_(True),
    np.datetime64("2020-01-02"),
    torch.Size([2, 3]),
    torch.bfloat16,
    torch.device("cuda", 3),
    pathlib.Path("a/b c"),
    pathlib.PurePath("/a"),
    argparse.Namespace(lr=0.1, out=pathlib.Path("x"), layers=[1, 2]),
    types.SimpleNamespace(a={1}),
]


def describe(value):
    """Shows types at every depth."""
    if isinstance(value, set):
        return type(value), sorted(map(repr, value))
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    return type(value), hex(value) if type(value) is int else repr(value)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_keeps_its_type_for_two_generations(path, value):
    sk.save({"v": value}, path)
    state = {"v": None}
    sk.load(state, path)
    sk.save(state, path, overwrite=True)
    sk.load(state, path)
    sk.load(used := {"v": "old"}, path)
    for got in state["v"], used["v"], sk.read(path)["v"]:
        assert describe(got) == describe(value)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (re.compile("a"), "re.Pattern"),
        (len, "builtin_function"),
        (time.gmtime(0), "struct_time"),
        (collections.defaultdict(fractions.Fraction), "defaultdict of"),
        (np.array([None]), "dtype object"),
        ({torch.ones(())}, "a tensor in"),
    ],
)
def test_anything_else_needs_pickle_both_ways(path, value, words):
    state = {"w": torch.ones(2), "config": {"odd": value}}
    with pytest.raises(sk.ArgumentError, match=f"'config.odd.*{words}.*allow_pickle"):
        sk.save(state, path)
    assert not path.exists()
    sk.save(state, path, allow_pickle=True)
    for attempt in lambda: sk.read(path), lambda: sk.load({"config": {}}, path):
        with pytest.raises(sk.ArgumentError, match=r"'config.odd'.*allow_pickle"):
            attempt()
    assert sk.read(path, ["w"])["w"].tolist() == [1, 1]
    sk.load(loaded := {"config": {}}, path, allow_pickle=True)
    assert describe(loaded["config"]["odd"]) == describe(value)


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return pathlib.Path.mkdir, (self.folder,)


def test_no_code_runs_without_consent(path, tmp_path):
    sk.save({"x": [Marker(tmp_path / "ran")]}, path, allow_pickle=True)
    for consent in False, "no":
        with pytest.raises(sk.ArgumentError):
            sk.load({"x": []}, path, allow_pickle=consent)
    assert not (tmp_path / "ran").exists()
    sk.read(path, allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_a_state_that_holds_itself_is_refused(path):
    loop = []
    loop += [loop, loop]
    for call in sk.save, sk.load:
        with pytest.raises(sk.ArgumentError, match=r"'loop.*nested more than"):
            call({"loop": loop}, path)


def test_key_types_are_kept(path):
    state = {25: 1, "25": 2, "a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}
    sk.save(state, path)
    sk.load(blank := {}, path)
    sk.save(blank, path, overwrite=True)
    assert_same(sk.read(path), state)


def test_containers_with_tensors_are_filled_in_place(path):
    def make(base):
        return {
            "ordered": collections.OrderedDict(w=torch.full((2,), base), n=base),
            "args": argparse.Namespace(w=torch.full((2,), base), n=base),
            "list": [torch.full((2,), base), base],
            "tuple": (torch.full((2,), base), base),
        }

    sk.save(make(1.0), path)
    state = make(0.0)
    before = dict(state)
    weight = state["tuple"][0]
    sk.load(state, path)
    assert repr(state) == repr(make(1.0))
    assert [key for key in state if state[key] is not before[key]] == ["tuple"]
    assert state["tuple"][0] is weight


def test_a_state_grows_into_what_was_saved(path):
    sk.save({"history": [{"loss": torch.ones(2)}, {"loss": 2.5}]}, path)
    sk.load(state := {"history": []}, path)
    assert repr(state) == "{'history': [{'loss': tensor([1., 1.])}, {'loss': 2.5}]}"


def test_a_mapping_that_gets_tensors_keeps_its_type(path):
    sk.save(
        {"log": collections.defaultdict(list, a=[counting(1)]), "args": {"w": counting(1)}}, path
    )
    sk.load(
        state := {"log": collections.defaultdict(list), "args": argparse.Namespace(w=None)}, path
    )
    assert (state["log"]["new"], state["log"]["a"], state["args"].w) == ([], [0], 0)


def test_odd_tensors(path):
    state = {
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
        "flags": torch.tensor([True, False]),
        "complex": torch.tensor([1 + 2j]).conj(),
        "fp8": counting(4, dtype=torch.float8_e4m3fn),
        "window": counting(16 << 20)[5:21],
        "turned": counting(2, 3).T,
    }
    assert sk.save(state, path).bytes_written < 16 << 10
    assert_same(sk.read(path), state)


def test_the_report_and_what_a_refused_load_leaves(path):
    sk.save({"a": counting(4), "b": 1, "n": 5, "wide": counting(4)}, path)
    state = {"a": torch.zeros(4, dtype=torch.bfloat16), "c": {1}, "n": 0, "wide": torch.zeros(6)}
    with pytest.raises(sk.MismatchError, match=r"'c'.*'wide'.*\[4\].*\[6\]") as refusal:
        sk.load(state, path)
    assert not refusal.value.state_modified
    assert (state["a"].sum(), state["n"]) == (0, 0)

    report = sk.load(state, path, strict=False)
    assert (report.missing, report.unexpected) == (["c"], ["b"])
    assert report.cast == [("a", "float32 [4]", "bfloat16 [4]")]
    assert [mismatch.key for mismatch in report.mismatched] == ["wide"]
    assert (state["a"].tolist(), state["c"], state["n"]) == ([0, 1, 2, 3], {1}, 5)


def test_the_rules_for_fine_tuning(path):
    sk.save({"run": {"ema": {"w": counting(2), "b": counting(1)}, "n": 1, "m": 2}}, path)
    state = {"model": {"w": torch.ones(3), "b": torch.ones(1)}, "n": 0, "m": 0}
    rules = {"prefix": "run", "rename": {"ema": "model"}, "drop": "n", "resize": ["*.w"]}
    sk.load(state, path, **rules, padding="zeros", overrides={"model.b": torch.full((1,), 9.0)})
    wanted = {"w": torch.tensor([0.0, 1, 0]), "b": torch.tensor([9.0])}
    assert_same(state, {"model": wanted, "n": 0, "m": 2})


def test_each_failure_has_its_exception(path):
    state = {"w": counting(100)}
    with pytest.raises(sk.NotFoundError):
        sk.load(state, path)
    sk.save(state, path)
    with pytest.raises(FileExistsError):
        sk.save(state, path)
    with pytest.raises(sk.UnsupportedError, match="'w'"):
        sk.save({"w": torch.eye(2).to_mkldnn()}, path, overwrite=True)
    with pytest.raises(sk.StorageError), files_up_to(1 << 20):
        sk.save({"w": torch.ones(1 << 20)}, path, overwrite=True)
    (shard,) = path.glob("*.shard")
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    with pytest.raises(sk.CorruptError, match=shard.name) as damage:
        sk.load(state, path)
    assert damage.value.state_modified


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        (sk.save, {"overwrite": "yes"}, "`overwrite`.*True or False"),
        (sk.save, {"deferred": True}, "no option 'deferred'"),
        (sk.save, {"device": "cpu"}, "no option 'device'"),
        (sk.async_save, {"threads": 2**40}, "`threads`"),
        (sk.load, {"mode": "fast"}, "`mode`.*'rank0'"),
        (sk.load, {"rename": ["a"]}, "`rename`"),
        (sk.load, {"silent_timeout": 0}, "`silent_timeout`"),
        (sk.load, {"group": 3}, "`group`"),
    ],
)
def test_a_bad_option_is_named(path, call, options, words):
    with pytest.raises(sk.ArgumentError, match=words):
        call({"n": 1}, path, **options)


def test_paths_of_every_kind(tmp_path):
    for path in tmp_path / "é x", bytes(tmp_path) + b"/\xff", f"{tmp_path}/slash/":
        assert sk.read(sk.save({"n": 1}, path).path) == {"n": 1}
    with pytest.raises(sk.ArgumentError, match="`path`"):
        sk.save({"n": 1}, None)
    with pytest.raises(sk.ArgumentError, match="must be a map"):
        sk.save(str(tmp_path), tmp_path / "swapped")
