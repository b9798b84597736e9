"""Makes an optimizer's next step wait until a deferred save has copied its tensors.

`async_save` and `Checkpointer.save` call `hold_steps`. The optimizer adapter asks `can_hold` first.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from shardkeep._errors import in_engine
from shardkeep._extension import core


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


def hold_steps(optimizers: Sequence[Any], save: core.SaveHandle) -> None:
    """Makes the next step of each optimizer wait until a deferred save has its copy."""
    for optimizer in optimizers:
        if optimizer not in _unstaged:
            optimizer.register_step_pre_hook(_wait_staged)
        _unstaged.setdefault(optimizer, []).append(save)
