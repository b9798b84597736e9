"""The adapter for a model: one module, or the several parts of a ModelState.

`_dispatch` makes one for each model in a state. A save is the state_dict under plain names. A load
needs more care, which is in `load`.
"""

from collections.abc import Sequence
from typing import Any

from torch.nn.parameter import is_lazy

from shardkeep._adapters.module.load import ModuleLoad
from shardkeep._errors import ArgumentError
from shardkeep._extension import core
from shardkeep._introspection import dotted
from shardkeep._models.model import Model
from shardkeep._state.adapter import Adapter
from shardkeep._state.context import CallContext
from shardkeep._versions import notes_of


def _merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    """Adds one part's entries to `whole`. Two parts may share a name only for the same tensor."""
    for name, value in part.items():
        if whole.setdefault(name, value) is not value:
            raise ArgumentError(
                f"two parts of the model have a {name!r}. Name layers as in the whole model"
            )


class ModelAdapter(Adapter):
    """Saves and loads `models` as one model, whose dotted name in the state is `name`."""

    def __init__(self, call: CallContext, name: str, models: Sequence[Model]) -> None:
        self._call = call
        self._name = name
        self._models = models
        self._loads: list[ModuleLoad] = []

    def _name_buffers(self) -> None:
        """Tells the engine which keys are buffers, whose copies may differ between ranks."""
        self.remarks.buffers = [
            dotted(model.plain(path), name)
            for model in self._models
            for path, module in model.modules
            for name, _ in module._buffers.items()
        ]

    def capture(self) -> Any:
        whole: dict[str, Any] = {}
        metadata: dict[str, Any] = {}
        for model in self._models:
            raw = model.state_dict()
            own = {model.plain(key): value for key, value in raw.items() if not is_lazy(value)}
            _merge(whole, own | model.flattened)
            # A wrapper and the module inside it have one plain name. The inner module comes later
            # in `_metadata`, so its version wins.
            metadata |= {model.plain(k): v for k, v in getattr(raw, "_metadata", {}).items()}
        self.remarks.notes = notes_of(metadata) if metadata else []
        self._name_buffers()
        return whole

    def prepare(self, saved: core.Saved) -> Any:
        self._loads = [ModuleLoad(self._call, m, saved, self.remarks) for m in self._models]
        whole: dict[str, Any] = {}
        for load in self._loads:
            _merge(whole, load.template)
        for load in self._loads:
            load.ask_for_spare(saved, whole)
        self._name_buffers()
        return whole

    def restore(self, loaded: Any) -> None:
        self._call.materializer.commit()
        for load in self._loads:
            load.restore(loaded)
        self._call.unfilled += [
            dotted(self._name, name)
            for model in self._models
            for name, _, tensor in model.tensors()
            if is_lazy(tensor) or tensor.is_meta
        ]
