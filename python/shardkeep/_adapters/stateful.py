"""The adapter for any object with state_dict and load_state_dict, such as a GradScaler.

`_dispatch` uses it when no more specific adapter fits.
"""

from typing import Any

from shardkeep._adapters.templates import TemplateBuilder
from shardkeep._extension import core
from shardkeep._state.adapter import Adapter
from shardkeep._state.context import CallContext


class StatefulAdapter(Adapter):
    """Saves `state_dict()`, and hands `load_state_dict` what torch.load would have given it."""

    def __init__(self, call: CallContext, stateful: Any) -> None:
        self._call = call
        self._stateful = stateful

    def capture(self) -> Any:
        return self._stateful.state_dict()

    def prepare(self, saved: core.Saved) -> Any:
        self._builder = TemplateBuilder(self._call, saved, self.remarks)
        return self._builder.template(self._stateful.state_dict())

    def restore(self, loaded: Any) -> None:
        self._call.materializer.commit()
        self._stateful.load_state_dict(self._builder.as_torch_load(loaded))
