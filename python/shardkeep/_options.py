"""The keyword arguments that the public calls share: their types, and their text for help().

Each group of keywords is a TypedDict, which a call takes as `**options: Unpack[Group]`. The group's
docstring explains each keyword once, and `@documents(Group)` copies those entries into the
docstring of the call. The extension checks the values and has the defaults
(python/binding/arguments.cc).
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from typing_extensions import TypedDict

from shardkeep._extension import HAS_TORCH
from shardkeep._reports import Mode
from shardkeep._stores import Location

if HAS_TORCH:
    import torch

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes] | Location
Format = Literal["native", "safetensors", "hf", "torch", "dcp"]
_Policy = Literal["error", "report"]
_Documented = TypeVar("_Documented")
# One entry of a docstring: an indented line that starts with a name, and its deeper lines.
_ENTRY = re.compile(r"^ {4}(\w+)(?::| \(default).*(?:\n {8}.*)*", re.MULTILINE)


def _entries(source: Any) -> dict[str, str]:
    """The docstring entries of a group of keywords and of its base groups, by keyword."""
    found = {entry[1]: entry[0] for entry in _ENTRY.finditer(inspect.getdoc(source) or "")}
    for base in getattr(source, "__orig_bases__", ()):
        if base is not TypedDict:
            found |= {name: text for name, text in _entries(base).items() if name not in found}
    return found


def documents(*groups: type) -> Callable[[_Documented], _Documented]:
    """A decorator that appends the entries of `groups` to a function's or class's docstring.

    A keyword that the docstring already explains keeps that explanation.
    """

    def extend(target: _Documented) -> _Documented:
        own = inspect.getdoc(target) or ""
        explained = {entry[1] for entry in _ENTRY.finditer(own)}
        shared = [t for group in groups for n, t in _entries(group).items() if n not in explained]
        target.__doc__ = "\n".join([own, "", "Keywords:", *shared])
        return target

    return extend


class RetentionKeywords:
    """The retention rules, which both Checkpointer and prune name in their signatures.

    Keys:
        keep_last (default None): Keep the newest checkpoint of each of the last N saved steps.
        keep_every (default None): Keep the newest checkpoint of each step that is a multiple of N.
        keep_best (default None): Keep the N checkpoints with the best value of `metric`. A
            checkpoint without that metric, or with NaN, is not ranked.
        metric (default ""): The name, among the `metrics` of a save, that `keep_best` ranks by.
        higher_is_better (default False): Whether a higher `metric` is better, as for an accuracy.
    """


class _Pickle(TypedDict, total=False):
    """The keyword that permits pickle.

    Keys:
        allow_pickle (default False): Pickle a value that Shardkeep cannot store otherwise, and
            unpickle such a value when loading. Unpickling can run any code, so set this only for
            checkpoints that you trust.
    """

    allow_pickle: bool


class _Resources(TypedDict, total=False):
    """How a call runs. These keywords do not change what is saved or loaded.

    Keys:
        threads (default None): This rank's worker threads. None means 8, or 32 for an object store.
        memory (default 256 MiB): The most bytes that this rank uses for I/O buffers. At least 8
            MiB.
        use_nccl (default True): If any rank passes False, CUDA tensors travel between ranks through
            host memory instead of NCCL.
        absent_timeout (default 600): Seconds to wait for another rank to join the call, or to
            return from your own code, such as a `state_dict`.
        silent_timeout (default 120): Seconds to wait for a heartbeat from a rank that has joined.
        stalled_timeout (default 1800): Seconds to wait for a read, write, sync or transfer to
            finish.
        on_progress (default None): A function `(done, total)`, called with this rank's bytes so far
            and in all. It must return quickly.
    """

    threads: int | None
    memory: int
    use_nccl: bool
    absent_timeout: float
    silent_timeout: float
    stalled_timeout: float
    on_progress: Callable[[int, int], object] | None


class _Differing(TypedDict, total=False):
    """The keyword that chooses among copies that differ.

    Keys:
        on_differing (default "error"): What to do when several ranks held different copies of a
            tensor, and a rank cannot get its own copy back. "error" fails, because the copies may
            be unmarked shards. "first" takes the lowest rank's copy. Declared replicas, module
            buffers and plain values take the lowest rank's copy in either case.
    """

    on_differing: Literal["error", "first"]


class CollectiveOptions(_Pickle, _Resources, total=False):
    """The keywords of every call that all ranks make together.

    Keys:
        group (default None): The ranks that make the call: a process group, an mpi4py communicator,
            or `shardkeep.ALONE` for this process by itself. None means the ranks of
            torch.distributed if it is initialised, else those of MPI under mpirun, else this
            process.
    """

    group: Any


class ReadOptions(_Differing, _Pickle, _Resources, total=False):
    """The keywords of `read`."""


class _ReplicaOptions(CollectiveOptions, total=False):
    """How a call compares the copies of a tensor that several ranks hold.

    Keys:
        replica_check (default "whole"): "whole" hashes every byte of each copy. "sampled" hashes
            only samples of a tensor beyond 256 KiB, and so can miss a difference.
        fail_on_differing (default False): Fail if the copies differ, instead of warning.
    """

    replica_check: Literal["sampled", "whole"]
    fail_on_differing: bool


class GatherOptions(_Differing, _ReplicaOptions, total=False):
    """The keywords of `gather`."""


class SaveOptions(_ReplicaOptions, total=False):
    """The keywords of every save.

    Keys:
        max_file_size (default 16 GiB): A rank starts another file rather than pass this many bytes.
    """

    max_file_size: int


class _Background(TypedDict, total=False):
    """The keywords of every save in the background.

    Keys:
        deferred (default False): Return from a background save before the optimizers' parameters
            and state are copied. The next `optimizer.step()` waits for that copy. Changing those
            tensors in any other way before then fails the save. On a GPU, only an optimizer with
            `capturable=False` is deferred, since a CUDA graph may step any other.
        snapshot_memory (default None): The most bytes that this rank's copy of the state may take.
            The save blocks until what does not fit is written. None means no limit.
        device_memory (default None): The most bytes that this rank's copy of the state may take on
            its GPUs. Tensors that fit are copied within their GPU, and the call does not wait for
            that copy. Every rank or none must give it.
    """

    deferred: bool
    snapshot_memory: int | None
    device_memory: int | None


class BackgroundOptions(_Background, SaveOptions, total=False):
    """The keywords of a Checkpointer."""


class _Positions(TypedDict, total=False):
    """The keyword for optimizers whose parameters have no names.

    Keys:
        by_position (default False): Take an optimizer whose model is not in the state as its own
            `state_dict`, which numbers the parameters, instead of refusing it. All ranks must then
            list the same parameters in the same order.
    """

    by_position: bool


class SingleSaveOptions(_Positions, SaveOptions, total=False):
    """The keywords of `save`.

    Keys:
        on_committed (default None): A function without arguments, which rank 0 calls once the
            checkpoint is committed and before the save ends on any rank. A background save calls it
            on its own thread. If it raises, the save fails on all ranks, and the checkpoint stays.
            It must make no collective call.
    """

    on_committed: Callable[[], object] | None


class AsyncSaveOptions(_Background, SingleSaveOptions, total=False):
    """The keywords of `async_save`."""


class _Selection(_Differing, total=False):
    """Which saved keys a load or an export takes, and under which names.

    Keys:
        prefix (default None): Take only what was saved under this dotted name, as if it were the
            root. With "model", the saved "model.head.weight" becomes "head.weight".
        rename (default None): A dict from saved names to wanted names, applied after `prefix`.
            `{"ema": "model"}` takes the EMA as the model. "" names the root.
        parts (default None): Take only what lies under these dotted names, such as `["model"]`.
            These names, and the patterns of other keywords, apply after `prefix` and `rename`.
        drop (default None): Patterns of keys to leave out, such as `["model.head", "*.bias"]`. `*`
            matches dots too, and a pattern covers all that lies under a name that it matches.
    """

    prefix: str | None
    rename: Mapping[str, str] | Iterable[tuple[str, str]] | None
    parts: Iterable[str] | None
    drop: Iterable[str] | None


@documents(_Selection)
class LoadRules(_Selection, total=False):
    """A dict of rules for what a load takes from a checkpoint, and what it forgives.

    `load` takes these rules as keywords, and `Checkpointer.resume` as `initial_rules`. Every key is
    optional.

    Keys:
        strict (default True): Missing, unexpected and mismatched keys raise MismatchError. With
            False they are only listed in the report, and the state keeps its own values for them.
        on_missing (default None): "error" or "report", for a key that the state has and the
            checkpoint lacks. None follows `strict`.
        on_unexpected (default None): "error" or "report", for a saved key that no rank wants,
            inside a loaded object or beside loaded tensors. None follows `strict`. A whole
            top-level part that the state lacks, such as the optimizer, is never an error.
        on_mismatch (default None): "error" or "report", for a key of another shape or kind, or of a
            dtype that cannot be cast. None follows `strict`.
        mode (default "auto"): Which rank reads what. In "direct", each rank reads its own part. In
            "exchange", each block is read once and sent to the ranks that want it. In "rank0", rank
            0 reads everything. "auto" chooses among the three.
        overrides (default None): A dict from dotted names to whole tensors or plain values, which
            are loaded in place of the saved ones.
        ignore_trailing_ones (default False): Accept shapes that differ only by trailing ones, such
            as [8, 4] and [8, 4, 1, 1].
        resize (default None): Patterns of tensors that may be longer or shorter than they were
            saved, such as an embedding after the vocabulary has grown. Elements keep their indices.
        padding (default "keep"): What the new elements of a resized tensor hold: "keep" leaves
            their values, and "zeros" clears them.
    """

    strict: bool
    on_missing: _Policy | None
    on_unexpected: _Policy | None
    on_mismatch: _Policy | None
    mode: Mode
    overrides: Mapping[str, Any] | None
    ignore_trailing_ones: bool
    resize: Iterable[str] | None
    padding: Literal["keep", "zeros"]


class _Device(TypedDict, total=False):
    """The keyword for a model without memory.

    Keys:
        device (default None): Where parameters and buffers on the meta device get their memory.
            None means the device of a DTensor's mesh, or else torch's default device.
    """

    device: Any


class ResumeOptions(LoadRules, _Device, _Pickle, total=False):
    """The keywords of `Checkpointer.resume`."""


class LoadOptions(LoadRules, _Device, _Positions, CollectiveOptions, total=False):
    """The keywords of `load`, `scatter` and `reshard`."""


class _Output(_Selection, total=False):
    """What an export or a conversion writes.

    Keys:
        dtype (default None): Cast float16, bfloat16, float32 and float64 tensors to this one of the
            four types. An optimizer's `step` is not cast. A number that is too large is an error.
        max_file_size (default None): Start another file rather than pass this many bytes. None
            means 5 GB for "hf", and 16 GiB for "native".
        assets (default None): The config and tokenizer files of an "hf" folder: a path, an object
            with `save_pretrained`, a dict from file names to contents, or a list of those. Only
            rank 0's count.
    """

    dtype: "torch.dtype | str | None"
    max_file_size: int | None
    assets: Any


class _Conversion(_Output, total=False):
    """What a conversion writes, beyond what an export does.

    Keys:
        world_size (default None): The number of ranks that a "native" or "dcp" result is laid out
            for. None means as many as saved the source.
    """

    world_size: int | None


@documents(_Conversion)
class ExportRules(_Conversion, total=False):
    """A dict of rules for what a Checkpointer exports, given as its `export_rules`.

    Every key is optional.

    Keys:
        format (default "hf"): "hf", "safetensors", "torch", "dcp" or "native", as in `convert`.
    """

    format: Format


class ExportOptions(_Output, _Positions, _ReplicaOptions, total=False):
    """The keywords of `export`."""


class ConvertOptions(_Conversion, CollectiveOptions, total=False):
    """The keywords of `convert`."""
