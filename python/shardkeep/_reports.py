"""The reports of saves, loads and runs. The extension makes them (python/binding/reports.cc).

Keys are dotted names, such as "model.head.weight". All ranks get the same value in a field, unless
its description speaks of this rank.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Mode = Literal["auto", "direct", "exchange", "rank0"]


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How long a call took on this rank, in seconds, including waits for the other ranks.

    Attributes:
        phases: The seconds of each phase. A save has wait, capture, plan, stage (in the background
            only), write and commit. A load has open, plan, read and apply.
        seconds: The time from start to end, including work in the background.
        blocked_seconds: The part of `seconds` for which the caller was blocked.
        job_bytes: The bytes that all ranks together wrote or read.
        job_bytes_reused: The bytes that all ranks together took over from an earlier checkpoint.
    """

    phases: dict[str, float]
    seconds: float
    blocked_seconds: float
    job_bytes: int
    job_bytes_reused: int

    @property
    def bytes_per_second(self) -> float:
        """The throughput of the whole job: `job_bytes` over `seconds`."""
        return self.job_bytes / self.seconds if self.seconds > 0 else 0.0


@dataclass(frozen=True, kw_only=True)
class Label:
    """What a trainer recorded with a checkpoint, in `Checkpointer.save`.

    Attributes:
        step: The training step.
        epoch: The epoch, or None if none was given.
        tag: The text, or "" if none was given.
        metrics: Rank 0's numbers by name, such as {"loss": 2.1}.
    """

    step: int
    epoch: int | None
    tag: str
    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class SaveReport:
    """The result of a save, an export or a conversion.

    Attributes:
        path: The folder or file that was written.
        bytes_written: The bytes that this rank wrote.
        bytes_reused: The bytes that this rank took over from an earlier checkpoint of the run.
        local: Whether the save went to a Checkpointer's local tier. `path` is then this node's
            part of the checkpoint, which lasts only until the next save.
        differing: The keys whose copies differ between ranks. A save keeps every copy, and an
            export the lowest rank's.
        warnings: The texts of the call's warnings.
        timing: How long the call took on this rank.
    """

    path: str
    bytes_written: int
    bytes_reused: int
    local: bool
    differing: list[str]
    warnings: list[str]
    timing: Timing


class Mismatch(NamedTuple):
    """A key that was saved with another dtype, shape or kind than the state has.

    Attributes:
        key: The dotted name.
        saved: What the checkpoint has, such as "float32 [4, 8]".
        wanted: What the state has, in the same form.
    """

    key: str
    saved: str
    wanted: str


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """The result of a load, a scatter or a reshard.

    Attributes:
        missing: The keys that some rank wants and that were not saved.
        unexpected: The saved keys that no rank wants.
        mismatched: The keys that were not loaded, because their shape, kind or dtype does not fit.
        cast: The tensors that were converted to another floating type.
        resized: The tensors that were loaded into another shape.
        unfilled: This rank's parameters and buffers that are still on the meta device, or lazy.
        bytes_read: The bytes that this rank read from storage.
        mode: The load mode that was used.
        label: The checkpoint's Label if a Checkpointer saved it, and otherwise None.
        warnings: The texts of the call's warnings.
        timing: How long the call took on this rank.
    """

    missing: list[str]
    unexpected: list[str]
    mismatched: list[Mismatch]
    cast: list[Mismatch]
    resized: list[Mismatch]
    unfilled: list[str]
    bytes_read: int
    mode: Mode
    label: Label | None
    warnings: list[str]
    timing: Timing


@dataclass(frozen=True, kw_only=True)
class ResumeResult(Label):
    """The result of `Checkpointer.resume`.

    Attributes:
        step: The last step that was trained, or 0 for a run that begins now.
        epoch, tag, metrics: The rest of the loaded checkpoint's Label.
        source: "run" for a checkpoint of the run or of `from_run`, "initial" for `initial`, or
            "fresh" if no checkpoint was loaded.
        path: The checkpoint that was loaded, or None.
        local: Whether the checkpoint came from the local tier. `path` is then this node's part.
        lost_step: A later step that was only in the local tier, and that the nodes could not supply
            whole, or None.
        report: The report of the load.
    """

    source: Literal["run", "initial", "fresh"]
    path: str | None
    local: bool
    lost_step: int | None
    report: LoadReport


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo(Label):
    """One checkpoint of a run folder.

    Attributes:
        step, epoch, tag, metrics: The checkpoint's Label.
        name: The path of its folder or file, relative to the run folder.
        format: "native", "safetensors", "hf", "torch" or "dcp", or "" if unknown.
        condition: "committed", "damaged", or "unfinished" for a save that is under way or was
            interrupted.
        damage: What is wrong with a damaged checkpoint, and otherwise "".
        bytes: The checkpoint's size.
        bytes_reused: How much of `bytes` its save took over from an earlier checkpoint.
        pinned: Whether the checkpoint is protected from pruning.
        sequence: A number that rises with each commit, from 1. It is 0 for another trainer's
            checkpoint, and for one without a sound index.
        parent: The name of the checkpoint that the job had last resumed from or saved, or None.
        time: When the checkpoint was committed, in seconds since 1970.
        local: Whether the checkpoint is in the local tier, and `name` is a folder there.
    """

    name: str
    format: str
    condition: Literal["committed", "damaged", "unfinished"]
    damage: str
    bytes: int
    bytes_reused: int
    pinned: bool
    sequence: int
    parent: str | None
    time: int
    local: bool
