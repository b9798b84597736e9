"""What the strategies for Lightning's Trainer and for Fabric share."""

import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem

import shardkeep as sk
from shardkeep._plugins import folders, job
from shardkeep._plugins.saves import HasSaves
from shardkeep._plugins.switches import wants_stock_saves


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


def _is_native(path: folders.Name) -> bool:
    """Whether a path or a URL is a committed checkpoint in Shardkeep's format."""
    if not folders.is_url(path):
        return folders.is_native(path)
    if str(path).startswith("http"):
        return False
    files = get_filesystem(path)
    files.invalidate_cache()
    return bool(files.isfile(f"{path}/{folders.INDEX}"))


class SavesInBackground(HasSaves):
    """A base class for the strategies, which comes before the stock class."""

    # Whether each rank has only a part of the model. If not, rank 0 saves alone.
    _is_sharded = False
    # These are the stock class's.
    checkpoint_io: Any
    root_device: Any

    @property
    def _ranks(self) -> job.Ranks:
        return job.Ranks(getattr(self, "world_size", 1))

    def _leaves_saves_to_stock(self) -> bool:
        return (
            wants_stock_saves()
            or self.root_device.type not in ("cpu", "cuda")
            # The user has asked for another way to write checkpoints.
            or not (self._is_sharded or type(self.checkpoint_io) is TorchCheckpointIO)
        )

    def _stock_writes_files(self) -> bool:
        """Whether the stock class writes a checkpoint as one file, and not as a folder."""
        is_full = getattr(self, "_state_dict_type", "full") == "full"
        return is_full and not getattr(self, "_save_distributed_checkpoint", False)

    def _find_native(self, path: folders.Name) -> str | None:
        """Waits for the last save, and returns the path if Shardkeep is to load it."""

        def find() -> str | None:
            return found if _is_native(found := os.path.expanduser(path)) else None

        self.wait_for_checkpoint()
        # The ranks' own paths may have unequal metrics in them.
        native: str | None = self._ranks.on_first(find) if self._is_sharded else find()
        return native

    def _start_save(self, state: Any, path: folders.Name, replaces_link: bool = False) -> None:
        def choose() -> tuple[str, bool]:
            return (own := os.path.expanduser(path)), replaces_link and os.path.islink(own)

        target, is_link = self._ranks.on_first(choose) if self._is_sharded else choose()
        if self._is_sharded or self._ranks.is_first:
            group = self._ranks.group if self._is_sharded else sk.ALONE
            self._saves.start(state, target, group, spare=(lambda _: False) if is_link else None)

    def _save_as_stock(self, path: folders.Name, write: Callable[[Any], object]) -> None:
        """Has the stock class write to a path, where there may be a folder of Shardkeep's."""
        target = Path(os.path.expanduser(path))

        def choose() -> tuple[Any, bool]:
            """Returns where to write, and whether that replaces a folder of Shardkeep's."""
            if folders.is_url(path) or not folders.is_native(target):
                return path, False
            if not self._stock_writes_files():
                return target, True
            if {*folders.others_in(target)} - {".metadata", "meta.pt"}:
                raise IsADirectoryError(f"{target} is a folder with other files in it")
            return folders.fresh_draft_of(target), True

        self.wait_for_checkpoint()
        chosen, replaces = self._ranks.on_first(choose)
        write(chosen)
        if replaces and self._stock_writes_files():
            self._ranks.on_first(lambda: folders.publish(chosen, target))
        elif replaces:
            self._ranks.on_first(lambda: folders.remove_native_files(target))
