"""What calls return. Keys are dotted names. Unless a field says otherwise, ranks agree on it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Mode = Literal["auto", "direct", "exchange", "rank0"]


@dataclass(frozen=True, kw_only=True)
class Timing:
    """This rank's times in seconds, which include waiting for the others."""

    phases: dict[str, float]
    seconds: float
    #: How much of that the call itself took.
    blocked_seconds: float
    #: Written or read by all ranks together.
    job_bytes: int

    @property
    def bytes_per_second(self) -> float:
        return self.job_bytes / self.seconds if self.seconds > 0 else 0.0


@dataclass(frozen=True, kw_only=True)
class Label:
    """What a trainer has said about a checkpoint of a run."""

    step: int
    epoch: int | None
    tag: str
    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class SaveReport:
    path: str
    #: By this rank.
    bytes_written: int
    #: Keys whose copies differ between ranks. A save keeps all, and an export the lowest rank's.
    differing: list[str]
    warnings: list[str]
    timing: Timing


class Mismatch(NamedTuple):
    key: str
    #: Such as "float32 [4, 8]".
    saved: str
    wanted: str


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    missing: list[str]
    #: Every saved key that no rank wants.
    unexpected: list[str]
    mismatched: list[Mismatch]
    #: Tensors that were converted to another floating type.
    cast: list[Mismatch]
    #: Tensors that were loaded into another shape.
    resized: list[Mismatch]
    #: This rank's parameters and buffers that are still on the meta device, or still lazy.
    unfilled: list[str]
    #: From storage, by this rank.
    bytes_read: int
    mode: Mode
    #: If a Checkpointer saved what was loaded.
    label: Label | None
    warnings: list[str]
    timing: Timing


@dataclass(frozen=True, kw_only=True)
class ResumeResult(Label):
    """The step is 0 for a run that begins now."""

    source: Literal["run", "initial", "fresh"]
    path: str | None
    report: LoadReport


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo(Label):
    #: The path of its folder or file, from the run folder.
    name: str
    #: "native", "safetensors", "hf", "torch" or "dcp". Empty if that is not known.
    format: str
    condition: Literal["committed", "damaged", "unfinished"]
    damage: str
    bytes: int
    pinned: bool
    #: Rises with each commit, from 1. It is 0 for another trainer's checkpoint.
    sequence: int
    parent: str | None
    #: Of the commit, in seconds since 1970.
    time: int


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    files: int
    bytes: int
    #: False for a format of which only the structure can be checked.
    has_checksums: bool
    #: The first fault of each damaged file. Empty if the checkpoint is sound.
    damage: list[str]


class Difference(NamedTuple):
    key: str
    #: Such as "only in the first".
    detail: str


@dataclass(frozen=True, kw_only=True)
class DiffReport:
    #: Keys that both have.
    compared: int
    differences: list[Difference]
