"""What `inspect`, `verify`, `diff` and `copy` return. python/binding/reports.cc makes the reports.

Keys are dotted names, such as "model.head.weight". All ranks get the same report.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class TensorStats(NamedTuple):
    """A summary of numbers, computed in float64. A complex number counts as its magnitude.

    Attributes:
        min, max, mean: Those of the finite numbers, or None if there is none.
        norm: The Euclidean norm of the finite numbers.
        nan, inf: How many numbers are NaN, and how many are infinite.
    """

    min: float | None
    max: float | None
    mean: float | None
    norm: float
    nan: int
    inf: int


class KeyInfo(NamedTuple):
    """One saved key, as `inspect` lists it.

    Attributes:
        key: The dotted name.
        path: The steps from the root to the key: names, integer keys and positions in lists.
        kind: "tensor", "value" for a plain value, "per_rank" for what a PerRank held, or "group"
            for all that lies deeper than `depth` under the key.
        dtype: torch's name for a tensor's dtype, such as "float32". None for other kinds.
        shape: A tensor's whole shape. None for other kinds.
        blocks: The (offset, shape) of each block in which a tensor is stored.
        bytes: The size of a tensor, or of a group's tensors. 0 for other kinds.
        stats: With `stats`, the TensorStats of all numbers under the key. None if it has none.
        parts: With `stats`, for a PerRank or for copies that differ: the TensorStats of each
            tensor, by a name such as "mean[rank 1]".
    """

    key: str
    path: tuple[str | int, ...]
    kind: Literal["tensor", "value", "per_rank", "group"]
    dtype: str | None
    shape: tuple[int, ...] | None
    blocks: list[tuple[tuple[int, ...], tuple[int, ...]]]
    bytes: int
    stats: TensorStats | None
    parts: dict[str, TensorStats]


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    """The result of `verify`.

    Attributes:
        files: The number of files that were checked.
        bytes: The number of bytes that were checked.
        has_checksums: False for a format without checksums, such as safetensors, of which only the
            structure can be checked.
        damage: The first fault of each damaged file. Empty if the checkpoint is sound.
        non_finite: With `finite`, the TensorStats of each tensor that has a NaN or an infinity.
        checkpoints: With `all`, the report of each checkpoint by its name, oldest first. The other
            fields then cover all of them.
    """

    files: int
    bytes: int
    has_checksums: bool
    damage: list[str]
    non_finite: dict[str, TensorStats]
    checkpoints: dict[str, "VerifyReport"]


class Difference(NamedTuple):
    """One key in which two checkpoints differ.

    Attributes:
        key: The dotted name.
        detail: How they differ, such as "only in the first" or "first differs at [0, 3]".
    """

    key: str
    detail: str


class Distance(NamedTuple):
    """How far two tensors a and b are apart. Infinite if they differ in a NaN or an infinity.

    Attributes:
        largest: The largest |a - b| of an element.
        relative: The Euclidean norm of a - b, divided by that of a.
        tied: The further keys of the tensor, in both checkpoints.
    """

    largest: float
    relative: float
    tied: list[str]


@dataclass(frozen=True, kw_only=True)
class DiffReport:
    """The result of `diff`.

    Attributes:
        compared: The number of keys that both checkpoints have.
        differences: A Difference for each key that differs. Empty if the two hold the same.
        distances: With `stats`, the Distance of each tensor that differs, the greatest relative one
            first.
        ties: With `stats`, the keys that only one checkpoint has, as a further name of a tensor
            that both have. They are not among the differences.
    """

    compared: int
    differences: list[Difference]
    distances: dict[str, Distance]
    ties: list[Difference]


@dataclass(frozen=True, kw_only=True)
class CopyReport:
    """The result of `copy`.

    Attributes:
        checkpoints: How many of the source's Shardkeep checkpoints the destination now has.
        bytes_copied: The bytes that all ranks together copied and read back.
        bytes_shared: The bytes that were linked, or copied within the destination's bucket.
        bytes_present: The bytes that an earlier copy had left in place.
        damage: What is wrong with each checkpoint that was left out, because its source is damaged.
        warnings: The texts of the call's warnings.
    """

    checkpoints: int
    bytes_copied: int
    bytes_shared: int
    bytes_present: int
    damage: list[str]
    warnings: list[str]
