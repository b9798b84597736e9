"""The adapter for the result of `module.state_dict()`, when a state holds that and not the module.

`_dispatch` makes one for each such dict.
"""

from collections import OrderedDict
from typing import Any

from shardkeep._adapters.templates import EXTRA_STATE, TemplateBuilder
from shardkeep._extension import core
from shardkeep._state.adapter import Adapter
from shardkeep._state.context import CallContext
from shardkeep._versions import notes_of, saved_metadata


class StateDictAdapter(Adapter):
    """Saves the dict with its `_metadata`.

    A load puts the saved `_metadata` into the dict, so that the program's later load_state_dict
    sees the versions that the modules had.
    """

    def __init__(self, call: CallContext, state_dict: Any) -> None:
        self._call = call
        self._state_dict = state_dict
        self._metadata: dict[str, Any] | None = None

    def capture(self) -> Any:
        self.remarks.notes = notes_of(self._state_dict._metadata)
        return dict(self._state_dict)

    def prepare(self, saved: core.Saved) -> Any:
        self._metadata = saved_metadata(saved, self._state_dict._metadata)
        # A module's extra state may have any structure, so its template follows what was saved.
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
