"""The state_dict of a module by itself."""

from collections import OrderedDict
from typing import Any

from shardkeep._adapters.templates import EXTRA_STATE, TemplateBuilder
from shardkeep._extension import core
from shardkeep._state.adapter import Adapter
from shardkeep._state.context import CallContext
from shardkeep._versions import notes_of, saved_metadata


class StateDictAdapter(Adapter):
    """A load leaves in it the versions that the modules had, for load_state_dict to go by."""

    def __init__(self, call: CallContext, state_dict: Any) -> None:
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
            key: TemplateBuilder(self._call, saved, self.remarks, key).template(value)
            if str(key).endswith(EXTRA_STATE) and saved.has(key)
            else value
            for key, value in self._state_dict.items()
        }

    def restore(self, loaded: Any) -> None:
        self._state_dict.update(loaded)
        if self._metadata is not None:
            self._state_dict._metadata = OrderedDict(self._metadata)
