"""The public ResumableLoader: a data loader whose position does not depend on the number of ranks.

DistributedSampler shuffles the dataset into one order, and deals it out to the ranks, one sample
each in turn. Ranks that have had equally many batches have together had a prefix of that order. The
length of that prefix is the position that is saved.
"""

import copy
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from shardkeep._errors import ArgumentError, MismatchError, UnsupportedError
from shardkeep._introspection import if_imported, is_instance, type_name

_TORCHDATA = "torchdata.stateful_dataloader"
_SAME_RANKS = "torchdata's StatefulDataLoader, in a PerRank, resumes it on the same ranks"


class ResumableLoader:
    """Wraps a DataLoader so that its position can be saved, and loaded on any number of ranks.

    Iterate over this object in place of the loader, and put it in the state. An iteration gives the
    rest of the current epoch. When it ends, the next epoch begins, so `set_epoch` is not needed.

    Args:
        loader: A DataLoader over a map-style dataset, with a DistributedSampler. A single process
            passes `DistributedSampler(dataset, num_replicas=1, rank=0)`.

    Raises:
        ArgumentError: `loader` is no DataLoader.
        UnsupportedError: The loader has an iterable dataset, another sampler or batch sampler, or
            `in_order=False`.
    """

    def __init__(self, loader: Any) -> None:
        self._sampler = _sampler_of(loader)
        self._seeded_by = loader.generator
        self._share = _ListSampler()
        self._loader = _with_sampler(self._share, loader)
        batches = loader.batch_sampler
        self._batch_size: int = 1 if batches is None else batches.batch_size
        self._batches = len(loader)
        # The position: an epoch, and how many samples of its order all ranks together have had.
        self._epoch, self._consumed = self.epoch, 0
        self._just_loaded = False
        # A token of the iteration whose prefetched batches follow on from the position. Any other
        # iteration must start its loader again.
        self._iteration: object = None

    @property
    def epoch(self) -> int:
        """The epoch of the next iteration. The sampler's `set_epoch` changes it."""
        return int(self._sampler.epoch)

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        iteration = object()
        # A load, or another iteration, may move the position between two batches.
        while self._iteration is not iteration:
            self._assign_samples()
            self._iteration = iteration
            for batch in self._loader:
                step = self._batch_size * self._sampler.num_replicas
                self._consumed = min(self._consumed + step, len(self._sampler.dataset))
                yield batch
                if self._iteration is not iteration:
                    break
        self._sampler.set_epoch(max(self.epoch, self._epoch + 1))
        self._epoch, self._consumed = self.epoch, 0

    def state_dict(self) -> dict[str, Any]:
        """Returns the position and the identity of the sample order. A save calls this for you."""
        # The position is a tensor, because a load on other ranks refuses a tensor that differed
        # between the ranks. Of a plain value it would take the lowest rank's.
        return {"position": torch.tensor(self._position(), device="cpu"), "order": self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position. A load calls this for you.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The position lies within an epoch, and the dataset's length or the
                sampler's seed has changed since.
        """
        epoch, consumed = state["position"].tolist()
        if consumed > 0 and state["order"] != self._order():
            raise MismatchError(
                f"the loader was saved within an epoch of the order {state['order']}, and its "
                f"order is now {self._order()}, so samples would be repeated and skipped"
            )
        self._sampler.set_epoch(epoch)
        self._epoch, self._consumed = epoch, consumed
        self._just_loaded = True
        self._iteration = None

    def _position(self) -> tuple[int, int]:
        """The epoch and the samples consumed. After `set_epoch` to another epoch, that is 0."""
        return self.epoch, self._consumed if self.epoch == self._epoch else 0

    def _order(self) -> dict[str, Any]:
        sampler = self._sampler
        seed = int(sampler.seed) if sampler.shuffle else None
        return {"samples": len(sampler.dataset), "seed": seed}

    def _assign_samples(self) -> None:
        """Gives this rank's sampler its share of the samples that the epoch has left."""
        if self._just_loaded and self.epoch < self._epoch:
            raise ArgumentError(
                f"the loader has resumed in epoch {self._epoch}, and `set_epoch` has put its "
                f"sampler back to epoch {self.epoch}. Start the loop at the loader's `epoch`"
            )
        self._just_loaded = False
        self._epoch, self._consumed = self._position()
        sampler, ranks = self._sampler, self._sampler.num_replicas
        whole = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
        whole.set_epoch(self._epoch)
        order = list(whole)
        left = len(order) - self._consumed
        each = left // ranks if sampler.drop_last else -(-left // ranks)
        first = self._consumed + sampler.rank
        self._share.indices = [order[(first + i * ranks) % len(order)] for i in range(each)]
        # Seed the workers from the position. A DataLoader would draw their seed from torch's
        # default generator. After a resume within an epoch, that would be a draw which the
        # uninterrupted job never made.
        seed = (self._seeded_by or torch).initial_seed()
        mixed = random.Random(f"{seed} {self._epoch} {first}").getrandbits(63)
        self._loader.generator.manual_seed(mixed)


class _ListSampler:
    """A sampler over a list that can be replaced, since a DataLoader's sampler cannot be."""

    def __init__(self) -> None:
        self.indices: list[int] = []

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


def _with_sampler(share: _ListSampler, loader: Any) -> Any:
    """A copy of `loader` that takes its indices from `share`, with no iteration under way."""
    twin, batches = copy.copy(loader), loader.batch_sampler
    if batches is not None:
        batches = type(batches)(share, batches.batch_size, batches.drop_last)
    vars(twin).update(
        sampler=share,
        batch_sampler=batches,
        generator=torch.Generator(torch.get_default_device()),
        _iterator=None,
    )
    if is_instance(loader, _TORCHDATA, "StatefulDataLoader"):
        twin.load_state_dict({})
        twin.next_iter_state = None
    return twin


def _iterates_as(value: object, *kinds: Any) -> bool:
    """Whether `value`'s class uses the `__iter__` of one of `kinds`, which may include None."""
    own = getattr(type(value), "__iter__", None)
    return any(kind is not None and own is kind.__iter__ for kind in kinds)


def _sampler_of(loader: Any) -> Any:
    """The loader's DistributedSampler. Refuses a loader whose position is no sample count."""
    if not isinstance(loader, DataLoader):
        raise ArgumentError(f"a ResumableLoader needs a DataLoader, not a {type_name(loader)}")
    if isinstance(loader.dataset, IterableDataset):
        raise UnsupportedError(
            f"an iterable dataset has no position that other ranks could take over. {_SAME_RANKS}"
        )
    is_torchdata = is_instance(loader, _TORCHDATA, "StatefulDataLoader")
    if is_torchdata and hasattr(loader.dataset, "state_dict"):
        raise UnsupportedError(
            f"the dataset has a state on each rank, which others cannot take over. {_SAME_RANKS}"
        )
    if loader.num_workers > 0 and not getattr(loader, "in_order", True):
        raise UnsupportedError("with `in_order=False`, a count of batches does not say which came")
    samplers = f"{_TORCHDATA}.sampler"
    batches = loader.batch_sampler
    known_batchers = (BatchSampler, if_imported(samplers, "BatchSampler"))
    if batches is not None and type(batches) not in known_batchers:
        raise UnsupportedError(
            f"a {type_name(batches)} makes batches in its own way. {_SAME_RANKS}"
        )
    sampler = loader.sampler if batches is None else batches.sampler
    stateful = if_imported(samplers, "StatefulDistributedSampler")
    if not _iterates_as(sampler, DistributedSampler, stateful):
        raise UnsupportedError(
            f"a ResumableLoader needs the order of a DistributedSampler, not that of a "
            f"{type_name(sampler)}. A process that is alone passes "
            "`DistributedSampler(dataset, num_replicas=1, rank=0)`"
        )
    return sampler
