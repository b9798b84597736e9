"""What the extension needs of every call: its ranks, and a way to rebuild what was saved.

The calls of `_tools` have no live state, and hand the extension a BasicCall. For the other calls,
`CallContext` extends it.
"""

from typing import Any

from shardkeep._ranks import Ranks
from shardkeep._state.composites import compose
from shardkeep._state.markers import PerRank
from shardkeep._values.codec import ValueCodec
from shardkeep._values.user_classes import KnownClasses


class BasicCall:
    """One public call that has no live state, as the extension sees it."""

    def __init__(self, ranks: Ranks, options: dict[str, Any]) -> None:
        """Removes `allow_pickle` from `options`, since only Python acts on it."""
        self.communicator = ranks.communicator
        self.classes = KnownClasses()
        rank = f"rank {self.communicator.rank} of {self.communicator.size}"
        self.values = ValueCodec(options.pop("allow_pickle", False) is True, self.classes, rank)

    def compose(self, entries: dict[Any, Any]) -> Any:
        """Rebuilds the object, such as a dataclass, that a loaded map of parts stands for."""
        return compose(entries, self.classes)

    def new_per_rank(self, value: Any, key: int | None, values: dict[int, Any] | None) -> PerRank:
        """Makes the PerRank that `read` or `gather` returns."""
        own = PerRank(value, key)
        own.all = values
        return own
