"""The adapter for torchdata's StatefulDataLoader, which `_dispatch` makes for each such loader."""

from typing import Any

from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._introspection import if_imported
from shardkeep._state.adapter import BLANK, Adapter

# The topic of the note with the number of ranks that saved the loader.
_RANKS = "ranks"


class TorchdataAdapter(Adapter):
    """Saves the loader's state_dict, and refuses to load it on another number of ranks.

    That state counts one rank's batches, which would mean other samples in a job of another size.
    """

    def __init__(self, loader: Any, ranks: int | None) -> None:
        """`ranks` is the job's size. It is None inside a PerRank, whose `on_resize` decides."""
        self._loader = loader
        self._ranks = ranks

    @staticmethod
    def takes(value: object) -> bool:
        """Whether `value` is such a loader. A subclass that overrides state_dict is not taken."""
        kind = if_imported("torchdata.stateful_dataloader", "StatefulDataLoader")
        return kind is not None and getattr(type(value), "state_dict", None) is kind.state_dict

    def capture(self) -> Any:
        self.remarks.notes = [] if self._ranks is None else [((), _RANKS, self._ranks)]
        return self._loader.state_dict()

    def prepare(self, saved: core.Saved) -> Any:
        """Asks for the saved state whole, since the loader's state_dict would start its workers."""
        for _, topic, ranks in saved.notes():
            if topic == _RANKS and self._ranks not in (None, ranks):
                raise MismatchError(
                    f"it counts the batches of {ranks} ranks, so {self._ranks} would repeat "
                    "or skip samples. Save a ResumableLoader, or leave it out with `drop`"
                )
        return BLANK

    def restore(self, loaded: Any) -> None:
        if loaded is not BLANK:
            self._loader.load_state_dict(loaded)
