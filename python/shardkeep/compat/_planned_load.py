"""Runs a load planner on this rank, and fills what its plan asks for through `sk.load`."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType

import shardkeep as sk
from shardkeep._introspection import dotted, local_of
from shardkeep._models.model import Model
from shardkeep._state.materializer import version_of
from shardkeep.compat._failures import before, together
from shardkeep.compat._metadata import Contents
from shardkeep.compat._overrides import overrides, refusal
from shardkeep.compat._planners import expanded, objects_in
from shardkeep.compat._tensors import StandIns

_TENSOR_HOOKS = frozenset(("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor"))


def _start(item: Any) -> list[int]:
    """Where the box that `item` reads starts in the whole saved tensor."""
    chunk = item.storage_index.offset or [0] * len(item.lengths)
    return [first + more for first, more in zip(chunk, item.storage_offsets, strict=True)]


class _TensorRead:
    """The items of a plan that read one saved tensor, and the `shard` that is loaded for them.

    With `in_place`, a single item is loaded straight into its target. Otherwise the smallest box
    around all items is loaded into a new tensor, and `commit` copies each item out of it.
    """

    def __init__(self, items: Sequence[Any], planner: Any, saved: Any, in_place: bool) -> None:
        self._planner = planner
        self._items = items
        self._in_place = in_place and len(items) == 1
        self._start = [min(axis) for axis in zip(*map(_start, items), strict=True)]
        if self._in_place:
            self._local = self._target(items[0])
        else:
            sizes = [
                max(_start(item)[axis] + item.lengths[axis] for item in items) - first
                for axis, first in enumerate(self._start)
            ]
            self._local = torch.empty(sizes, dtype=saved.properties.dtype, device="cpu")
        is_whole = self._local.shape == saved.size
        self.shard = self._local if is_whole else sk.Sharded(self._local, saved.size, self._start)

    def _target(self, item: Any) -> Any:
        target = self._planner.resolve_tensor(item).detach()
        if target.shape != item.lengths:
            raise sk.MismatchError(
                f"the planner reads {list(item.lengths)} of {item.storage_index.fqn!r} into a "
                f"tensor of {list(target.shape)}"
            )
        return target

    def commit(self) -> None:
        for item in () if self._in_place else self._items:
            piece = self._local
            for axis, first in enumerate(_start(item)):
                piece = piece.narrow(axis, first - self._start[axis], item.lengths[axis])
            self._planner.commit_tensor(item, self._target(item).copy_(piece))


class PlanRead:
    """Turns a LoadPlan into a `state` for `sk.load`, and then hands the result to the planner."""

    def __init__(self, plan: Any, planner: Any, contents: Contents) -> None:
        self._planner = planner
        self._stored = contents.stored
        self._values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        by_key = defaultdict(list)
        for item in plan.items:
            if item.storage_index.fqn not in contents.entries:
                raise sk.MismatchError(
                    f"{str(contents.path)!r} does not match the planner's plan: it lacks "
                    f"{item.storage_index.fqn!r}"
                )
            if item.type != LoadItemType.BYTE_IO:
                by_key[item.storage_index.fqn].append(item)
        # The planner's own metadata has the shapes that its plan assumes.
        assumed = getattr(getattr(planner, "metadata", None), "state_dict_metadata", {})
        # A planner's own hooks may hand out one buffer for all items, so they run item by item.
        in_place = _TENSOR_HOOKS.isdisjoint(overrides(planner, DefaultLoadPlanner))
        self._tensors = {
            key: _TensorRead(items, planner, assumed.get(key, contents.entries[key]), in_place)
            for key, items in by_key.items()
        }
        self.state = {self._stored[key]: read.shard for key, read in self._tensors.items()}
        self.state |= {self._stored[item.storage_index.fqn]: None for item in self._values}

    def commit(self) -> None:
        for read in self._tensors.values():
            read.commit()
        wholes = {self._stored[item.storage_index.fqn] for item in self._values}
        parts = flatten_state_dict({key: self.state[key] for key in wholes})[0]
        for item in self._values:
            key = item.storage_index.fqn
            # A planner takes a value as the bytes of torch.save. These bytes are made here, so no
            # pickle from the checkpoint reaches the planner's torch.load.
            value = io.BytesIO()
            torch.save(parts[key] if key in parts else self.state[self._stored[key]], value)
            value.seek(0)
            self._planner.load_bytes(item, value)


def _match_objects(state: Any, shown: dict[Any, Any], contents: Contents) -> None:
    """Shows a planner the names that DCP would have saved for the modules and optimizers."""
    for key in objects_in(state):
        if isinstance(state[key], torch.nn.Module):
            plain = Model(state[key]).plain
            for name in shown[key]:
                wrapped, saved = dotted(key, name), dotted(key, plain(name))
                if wrapped not in contents.entries and saved in contents.entries:
                    contents.alias(wrapped, saved, (str(key), name))
        elif isinstance(state[key], torch.optim.Optimizer) and any(
            path[:2] == (str(key), "settings") for path in contents.paths.values()
        ):
            raise refusal(
                "planner",
                f"{key!r} was saved by parameter name, which the optimizer's state_dict does not "
                "have. Load the optimizer and its module without the planner",
            )


def _local_plan(planner: Any) -> Any:
    try:
        return planner.finish_plan(planner.create_local_plan())
    except (RuntimeError, ValueError) as error:
        if str(error).startswith(("Missing key in checkpoint", "Size mismatch")):
            raise sk.MismatchError(str(error)) from error
        raise


@contextmanager
def _changing_state(group: Any) -> Iterator[None]:
    """Wraps the work that follows the reading, when a failure leaves the state changed."""
    try:
        with together(group):
            yield
    except sk.Error as error:
        error.state_modified = True
        raise


def load_as_planned(
    state: Any,
    planner: Any,
    path: Any,
    load: Callable[[Any], object],
    group: Any,
    load_id: str | None,
    is_coordinator: bool,
) -> None:
    """Loads `state` by the plan of `planner`. `load` is `sk.load` of `path` on `group`."""
    with before(load):
        shown = expanded(state)
    with StandIns(shown) as stand_ins:
        with before(load):
            # With one chunk for each tensor, a plan has one item for each of the rank's shards.
            contents = Contents(path, in_blocks=False)
            _match_objects(state, shown, contents)
            stand_ins.give_memory()
            planner.set_up_planner(shown, contents.metadata(load_id), is_coordinator)
            read = PlanRead(_local_plan(planner), planner, contents)
        load(read.state)
        with _changing_state(group):
            read.commit()
        stand_ins.keep_memory(lambda _, new: version_of(new) > 0 or not local_of(new).numel())
    objects = objects_in(state)
    with _changing_state(group):
        for key in objects:
            state[key].load_state_dict(shown[key])
    for key, value in shown.items():
        if key not in objects:
            state[key] = value
