"""Objects with state_dict and load_state_dict, and the state_dict of a module by itself."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from shardkeep._adapters.templates import EXTRA_STATE, Follower
from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._introspection import loaded
from shardkeep._state.adapter import BLANK, Adapter
from shardkeep._versions import notes_of, saved_metadata

if TYPE_CHECKING:
    from shardkeep._dispatch import Call

_RANKS = "ranks"


class StatefulAdapter(Adapter):
    def __init__(self, call: "Call", stateful: Any) -> None:
        super().__init__()
        self._call = call
        self._stateful = stateful

    def capture(self) -> Any:
        return self._stateful.state_dict()

    def prepare(self, saved: core.Saved) -> Any:
        self._follower = Follower(self._call, saved, self.remarks)
        return self._follower.template(self._stateful.state_dict())

    def restore(self, loaded: Any) -> None:
        self._call.stand_ins.commit()
        self._stateful.load_state_dict(self._follower.handed(loaded))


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
        kind = loaded("torchdata.stateful_dataloader", "StatefulDataLoader")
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


class StateDictAdapter(Adapter):
    """A load leaves in it the versions that the modules had, for load_state_dict to go by."""

    def __init__(self, call: "Call", state_dict: Any) -> None:
        super().__init__()
        self._call = call
        self._state_dict = state_dict
        self._metadata: dict[str, Any] | None = None

    def capture(self) -> Any:
        self.remarks.notes = notes_of(self._state_dict._metadata)
        return dict(self._state_dict)

    def prepare(self, saved: core.Saved) -> Any:
        self._metadata = saved_metadata(saved, self._state_dict._metadata)
        return {
            key: Follower(self._call, saved, self.remarks, key).template(value)
            if str(key).endswith(EXTRA_STATE) and saved.has(key)
            else value
            for key, value in self._state_dict.items()
        }

    def restore(self, loaded: Any) -> None:
        self._state_dict.update(loaded)
        if self._metadata is not None:
            self._state_dict._metadata = OrderedDict(self._metadata)
