"""The context that the adapters of one call share.

`_dispatch.Call` extends it. Adapters know only this base class, so they do not import the module
that chooses among them.
"""

from collections.abc import Callable
from typing import Any

from shardkeep._extension import core
from shardkeep._ranks import Ranks
from shardkeep._state.basic_call import BasicCall
from shardkeep._state.materializer import Materializer
from shardkeep._state.tensors import placing


class CallContext(BasicCall):
    """What lasts for one public call, and is shared by all the objects in its state."""

    def __init__(self, ranks: Ranks, options: dict[str, Any], device: Any) -> None:
        super().__init__(ranks, options)
        self._ranks = ranks
        self.materializer = Materializer(device)
        # Work to do once every object is restored, such as a scheduler setting its rates.
        self.after_load: list[Callable[[], None]] = []
        # For each optimizer that was loaded, by id: whether its learning rates were loaded too.
        self.has_rates: dict[int, bool] = {}
        # The optimizers whose next step must wait for this deferred save.
        self.deferred_optimizers: list[Any] = []
        # The dotted names of parameters and buffers that the load has left without memory.
        self.unfilled: list[str] = []

    def placing(self, spec: Any) -> core.Placing:
        """The engine's form of a DTensor's `_spec`, on the ranks of this call."""
        return placing(spec, self._ranks)
