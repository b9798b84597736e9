"""Moves bytes in host memory between the ranks of a process group, over gloo.

`_ranks` hands the extension a way to make a GlooLink. One thread of the extension then uses the
link (python/binding/torch_group.cc).
"""

import datetime
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

_CONNECT_TIMEOUT = datetime.timedelta(minutes=10)
# Gloo closes a connection when a wait expires, so the deadlines are left to the engine.
_FOREVER = datetime.timedelta(days=365)


class GlooLink:
    """A gloo backend of Shardkeep's own. `name` keeps its keys in `store` apart from others'."""

    def __init__(self, store: Any, rank: int, size: int, name: str) -> None:
        own = dist.PrefixStore(f"shardkeep/{name}", store)
        self._backend = dist.ProcessGroupGloo(own, rank, size, _CONNECT_TIMEOUT)
        self._posted: deque[list[Any]] = deque()

    def post(self, transfers: list[tuple[str, int, memoryview]]) -> None:
        """Starts a group of transfers. Each is a verb, the peer or the root, and the bytes."""
        works: list[Any] = []
        self._posted.append(works)
        for verb, peer, memory in transfers:
            tensors = [torch.frombuffer(memory, dtype=torch.uint8)]
            if verb == "broadcast":
                options = dist.BroadcastOptions()
                options.rootRank, options.timeout = peer, _FOREVER
                works.append(self._backend.broadcast(tensors, options))
            else:
                start = self._backend.send if verb == "send" else self._backend.recv
                works.append(start(tensors, peer, 0))

    def await_oldest(self) -> None:
        """Waits for the oldest group that `post` has started."""
        for work in self._posted[0]:
            work.wait(_FOREVER)
        self._posted.popleft()
