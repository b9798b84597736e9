"""Values of the program's own classes, which need no pickle and make a load import nothing."""

import collections
import dataclasses
import enum
import sys
import typing

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting, run_program

import shardkeep as sk


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


Point = collections.namedtuple("Point", "x y")


class Best(typing.NamedTuple):
    loss: float
    weights: typing.Any = None


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARM
    losses: list = dataclasses.field(default_factory=list)
    best: typing.Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float = 0.0
    where: Point = None


class Attributes(dict):
    __getattr__ = dict.__getitem__


PAIRS = [
    (Phase.MAIN, Phase.WARM),
    (Level.HIGH, Level.LOW),
    (Access.READ | Access.WRITE, Access.READ),
    (Point(1, 2), Point(0, 0)),
    (Best(0.5, counting(3)), Best(9.0)),
    (Best(0.5, counting(3)), Best(9.0, torch.zeros(3))),
    (Progress(3, Phase.MAIN, [0.5], Best(1.0)), Progress()),
    (Progress(3, best=counting(2)), Progress()),
    (Progress(3, best=counting(2)), Progress(best=torch.zeros(2))),
    (Settings(0.1, Point(1, 2)), Settings()),
    (Attributes(rate=0.1, inner=Attributes(a=1)), Attributes()),
    (torch.__version__, ""),
    ([Point(1, Phase.MAIN)], []),
    ({Phase.MAIN: 1}, {}),
]


def described(value):
    return type(value), repr(value)


@pytest.mark.parametrize(("saved", "fresh"), PAIRS, ids=lambda value: type(value).__name__)
def test_a_value_keeps_its_class_for_two_generations(path, saved, fresh):
    sk.save({"v": saved}, path)
    for template in None, fresh:
        sk.load(state := {"v": template}, path)
        assert described(state["v"]) == described(saved)
    sk.save(state, path, overwrite=True)
    assert described(sk.read(path)["v"]) == described(saved)


def test_a_dataclass_that_the_trainer_holds_is_updated(path):
    sk.save({"progress": Progress(7)}, path)
    sk.load({"progress": (progress := Progress())}, path)
    assert progress.step == 7


def test_a_class_that_was_renamed_or_has_grown(path):
    @dataclasses.dataclass
    class Old:
        step: int

    sk.save({"progress": Old(7), "phase": enum.Enum("Old", {"MAIN": "main"}).MAIN}, path)
    sk.load(state := {"progress": Progress(losses=[1]), "phase": Phase.WARM}, path)
    assert state == {"progress": Progress(7, losses=[1]), "phase": Phase.MAIN}


def test_no_class_is_imported_because_a_checkpoint_names_it(tmp_path, path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    rate: float\n"
    )
    source = "import elsewhere; sk.save({'config': elsewhere.Config(0.1)}, sys.argv[1])"
    run_program(tmp_path, source, path)
    monkeypatch.syspath_prepend(tmp_path)
    assert sk.read(path) == {"config": {"rate": 0.1}}
    assert "elsewhere" not in sys.modules


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("save", [lambda s, to: dcp.save(s, checkpoint_id=to), torch.save])
def test_in_another_tools_pickle(path, save):
    saved = {"w": counting(2), "progress": Progress(3, Phase.MAIN, [0.5]), "at": Settings(0.5)}
    save(saved, path)
    sk.load(state := {"w": torch.zeros(2), "progress": Progress(), "at": Settings()}, path)
    assert_same(state, saved)


class Unknown:
    pass


def test_an_opaque_value_is_refused_before_anything_changes(path):
    torch.save({"w": counting(2), "z": Unknown()}, path)
    with pytest.raises(sk.UnsupportedError, match=r"'z'.*Unknown") as refusal:
        sk.load(state := {"w": torch.ones(2), "z": None}, path)
    assert (refusal.value.state_modified, state["w"].tolist()) == (False, [1, 1])
