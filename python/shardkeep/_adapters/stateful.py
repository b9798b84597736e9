"""Objects with state_dict and load_state_dict, and the state_dict of a module by itself."""

from typing import Any

from shardkeep._adapters.templates import TemplateBuilder
from shardkeep._extension import core
from shardkeep._state.adapter import Adapter
from shardkeep._state.context import CallContext


class StatefulAdapter(Adapter):
    def __init__(self, call: CallContext, stateful: Any) -> None:
        super().__init__()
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
