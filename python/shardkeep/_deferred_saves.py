"""Makes an optimizer's next step wait until a deferred save has copied its tensors.

Freeing the memory of an optimizer's CPU tensor waits too, since the save would read freed memory.
`async_save` and `Checkpointer.save` call `hold_steps`. The optimizer adapter asks `can_hold` first.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._errors import in_engine
from shardkeep._extension import core
from shardkeep._introspection import leaves, local_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def can_hold(optimizer: Any) -> bool:
    """Whether a hook on `optimizer.step` can keep the parameters from changing.

    A wrapper such as Lookahead has no step hooks, or changes parameters outside of any step.
    """
    has_hooks = "_optimizer_step_pre_hooks" in vars(optimizer)
    return has_hooks and not hasattr(optimizer, "base_optimizer")


# For each optimizer that has the step hook, the saves that its next step must wait for.
_unstaged: weakref.WeakKeyDictionary[Any, list[core.SaveHandle]] = weakref.WeakKeyDictionary()


def _wait_staged(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    saves = _unstaged.get(optimizer, [])
    while saves:
        with in_engine():
            saves[-1].wait_staged()
        saves.pop()


# For each optimizer with unstaged saves, the identities of its tensors' storages, once known.
_storages: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def _storages_of(optimizer: Any) -> set[int]:
    if optimizer not in _storages:
        held = leaves([optimizer.param_groups, list(optimizer.state.values())])
        tensors = (local_of(value) for _, value in held)
        dense = (tensor for tensor in tensors if type(tensor) in _PLAIN and not tensor.is_sparse)
        _storages[optimizer] = {tensor.untyped_storage()._cdata for tensor in dense}
    return _storages[optimizer]


@functools.cache
def _hold_resizes() -> None:
    """Wraps `UntypedStorage.resize_`, by which FSDP and offloading libraries free memory.

    A GPU's allocator keeps freed memory mapped, so there the save can detect the change afterwards.
    """
    resize = torch.UntypedStorage.resize_

    @functools.wraps(resize)
    def wait_and_resize(storage: Any, size: int) -> Any:
        for optimizer, saves in list(_unstaged.items()):
            if saves and storage.device.type == "cpu" and storage._cdata in _storages_of(optimizer):
                _wait_staged(optimizer, (), {})
        return resize(storage, size)

    torch.UntypedStorage.resize_ = wait_and_resize


def hold_steps(optimizers: Sequence[Any], save: core.SaveHandle) -> None:
    """Makes the next step of each optimizer wait until a deferred save has its copy."""
    for optimizer in optimizers:
        if optimizer not in _unstaged:
            optimizer.register_step_pre_hook(_wait_staged)
        _unstaged.setdefault(optimizer, []).append(save)
        _storages.pop(optimizer, None)
        _hold_resizes()
