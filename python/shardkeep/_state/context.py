"""What the adapters of one call share."""

from collections.abc import Callable
from typing import Any

from shardkeep._extension import core
from shardkeep._ranks import Ranks
from shardkeep._state.materializer import Materializer
from shardkeep._state.tensors import placing
from shardkeep._values.user_classes import KnownClasses


class CallContext:
    def __init__(self, ranks: Ranks, device: Any) -> None:
        self._ranks = ranks
        self.classes = KnownClasses()
        self.materializer = Materializer(device)
        self.after_load: list[Callable[[], None]] = []
        # By the id of each optimizer that an adapter has loaded, whether it has got its rates.
        self.has_rates: dict[int, bool] = {}
        self.deferred_optimizers: list[Any] = []
        self.unfilled: list[str] = []

    def placing(self, spec: Any) -> core.Placing:
        return placing(spec, self._ranks)
