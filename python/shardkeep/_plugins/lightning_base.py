"""What the strategies for Lightning's Trainer and for Fabric share."""

import functools
import operator
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem

import shardkeep as sk
from shardkeep._plugins import folders, job
from shardkeep._plugins.saves import Saves
from shardkeep._plugins.switches import allows_pickle, wants_stock_saves


class _Pickled:
    """Makes Shardkeep pickle an object whole, where it would save only the `state_dict`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._value,), 0)


def is_live(value: Any) -> bool:
    return hasattr(value, "load_state_dict") and not isinstance(value, dict | type)


def as_data(value: Any) -> Any:
    """The value in a form that reads back as it is, even with a module as a hyperparameter."""
    if is_live(value):
        return _Pickled(value)
    if type(value) is dict:
        return {key: as_data(item) for key, item in value.items()}
    return type(value)(map(as_data, value)) if type(value) in (list, tuple) else value


def is_native(path: folders.Name) -> bool:
    """Whether a path or a URL is a committed checkpoint in Shardkeep's format."""
    if not folders.is_url(path):
        return folders.is_native(path)
    if str(path).startswith("http"):
        return False
    files = get_filesystem(path)
    files.invalidate_cache()
    return bool(files.isfile(f"{path}/{folders.INDEX}"))


def read_except(path: folders.Name, parts: Container[Any], weights_only: bool | None) -> Any:
    """Reads a checkpoint's other top-level keys."""
    keys = [key for key in job.parts_in(path) if key not in parts]
    return sk.read(path, keys, allow_pickle=allows_pickle(weights_only)) if keys else {}


class SavesInBackground:
    """A base class for the strategies, which comes before the stock class."""

    # Whether each rank has only a part of the model. If not, rank 0 saves alone.
    _is_sharded = False
    # These are the stock class's.
    checkpoint_io: Any
    root_device: Any

    @functools.cached_property
    def _saves(self) -> Saves:
        return Saves()

    @property
    def _ranks(self) -> job.Ranks:
        return job.Ranks(getattr(self, "world_size", 1))

    def wait_for_checkpoint(self) -> None:
        """Waits until the last checkpoint is on the disk. Every rank must make the call."""
        self._ranks.on_each(self._saves.wait)

    def _leaves_saves_to_stock(self) -> bool:
        return (
            wants_stock_saves()
            or self.root_device.type not in ("cpu", "cuda")
            # The user has asked for another way to write checkpoints.
            or not (self._is_sharded or type(self.checkpoint_io) is TorchCheckpointIO)
        )

    def _start_save(self, state: Any, path: folders.Name) -> None:
        """Rank 0's path counts, since the ranks' own may have unequal metrics in them."""
        if self._is_sharded:
            self._saves.start(state, self._ranks.on_first(lambda: path), self._ranks.group)
        elif self._ranks.is_first:
            self._saves.start(state, path, sk.ALONE)

    def _save_as_stock(self, path: folders.Name, write: Callable[[Any], object]) -> None:
        """Has the stock class write to a path, where there may be a folder of Shardkeep's."""

        def choose() -> folders.Name:
            if folders.is_url(path) or not folders.is_native(path):
                return path
            folders.remove(draft := folders.draft_of(Path(path)))
            return draft

        def publish(chosen: folders.Name) -> None:
            if chosen != path:
                folders.publish(Path(chosen), Path(path))

        self.wait_for_checkpoint()
        chosen = self._ranks.on_first(choose)
        write(chosen)
        self._ranks.on_first(lambda: publish(chosen))
