"""Makes an optimizer's next step wait until a deferred save has copied its tensors.

`async_save` and `Checkpointer.save` call `hold_steps`. The optimizer adapter asks `can_hold` first.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._errors import in_engine
from shardkeep._extension import core
from shardkeep._introspection import local_of


def can_hold(optimizer: Any) -> bool:
    """Whether a hook on `optimizer.step` can keep the parameters from changing.

    A wrapper such as Lookahead has no step hooks, or changes parameters outside of any step.
    """
    if "_optimizer_step_pre_hooks" not in vars(optimizer) or hasattr(optimizer, "base_optimizer"):
        return False
    return not any(map(_may_be_replayed, optimizer.param_groups))


def _may_be_replayed(group: dict[str, Any]) -> bool:
    """Whether a CUDA graph may step this parameter group, which no hook or version counter shows.

    torch refuses to capture a group with `capturable=False`.
    """
    return bool(group.get("capturable", True)) and any(p.is_cuda for p in group["params"])


# For each optimizer that has the step hook, the saves that its next step must wait for.
_unstaged: weakref.WeakKeyDictionary[Any, list[core.SaveHandle]] = weakref.WeakKeyDictionary()


def _end_copy_on_write(optimizer: Any) -> None:
    """Makes the CPU tensors that a deferred save left copy-on-write plain again, without a copy.

    torch refuses to do so inside a parallel loop, where an optimizer's kernel may ask for it.
    """
    values = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for state in optimizer.state.values():
        values.extend(state.values() if isinstance(state, dict) else [state])
    for local in map(local_of, values):
        plain = type(local) in (torch.Tensor, torch.nn.Parameter)
        if plain and local.is_cpu and local.layout == torch.strided:
            local.data_ptr()


def _wait_staged(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if not (saves := _unstaged.get(optimizer)):
        return
    while saves:
        with in_engine():
            saves[-1].wait_staged()
        saves.pop()
    _end_copy_on_write(optimizer)


def hold_steps(optimizers: Sequence[Any], save: core.SaveHandle) -> None:
    """Makes the next step of each optimizer wait until a deferred save has its copy."""
    for optimizer in optimizers:
        if optimizer not in _unstaged:
            optimizer.register_step_pre_hook(_wait_staged)
        _unstaged.setdefault(optimizer, []).append(save)
