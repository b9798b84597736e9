"""torchdata's StatefulDataLoader."""

from typing import Any

from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._introspection import if_imported
from shardkeep._state.adapter import BLANK, Adapter

_RANKS = "ranks"


class TorchdataAdapter(Adapter):
    """A StatefulDataLoader, whose state counts the batches of one rank of a job of one size."""

    def __init__(self, loader: Any, ranks: int | None) -> None:
        """`ranks` is None within a PerRank, which has its own rule for other ranks."""
        super().__init__()
        self._loader = loader
        self._ranks = ranks

    @staticmethod
    def takes(value: object) -> bool:
        """A subclass with a state_dict of its own may know better."""
        kind = if_imported("torchdata.stateful_dataloader", "StatefulDataLoader")
        return kind is not None and getattr(type(value), "state_dict", None) is kind.state_dict

    def capture(self) -> Any:
        self.remarks.notes = [] if self._ranks is None else [((), _RANKS, self._ranks)]
        return self._loader.state_dict()

    def prepare(self, saved: core.Saved) -> Any:
        """The fresh loader is not asked for its state, which would start its workers."""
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
