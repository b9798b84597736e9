"""Whether the state that one class saved is of use to another."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from shardkeep._errors import MismatchError
from shardkeep._models.frameworks import groups_of
from shardkeep._values.user_classes import KnownClasses

# What the classes of one algorithm differ in, as with Adam, FusedAdam and AdamW8bit.
_VARIANT = re.compile(r"_|fused|paged|cpu|deepspeed|distributed|(?<=adam)w|\d+bit|fp\d+")
# What any two have in common.
_GENERAL = frozenset(("object", "abc", "generic", "optimizer", "lrscheduler", "baseoptimizer"))
# What schedulers add to the settings of any optimizer.
_ADDED = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def _algorithms(names: Iterable[str]) -> set[str]:
    return {_VARIANT.sub("", re.split("[:.]", name)[-1].lower()) for name in names} - _GENERAL


def is_same_algorithm(saved: str, live: type, classes: KnownClasses) -> bool:
    """Raises if it is known to be none. False if the program lacks the saved class."""
    theirs = classes.find(saved)
    lineage = [saved] if theirs is None else [kind.__name__ for kind in theirs.__mro__]
    if _algorithms([saved]) & _algorithms(kind.__name__ for kind in live.__mro__):
        return True
    if _algorithms([live.__name__]) & _algorithms(lineage):
        return True
    if theirs is None:
        return False
    raise wrong_class_error(f"it was saved by a {re.split('[:.]', saved)[-1]}", live)


def wrong_class_error(evidence: str, live: type) -> MismatchError:
    return MismatchError(
        f"{evidence}, and is of no use to a {live.__name__}. To start this one afresh, leave it "
        "out of the state or name it in `drop`"
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, float | int | tuple) and not isinstance(value, bool)


def check_settings(optimizer: Any, saved: Collection[str], left_out: Collection[str]) -> None:
    """Raises if each of the two has a setting that the other lacks. A newer release only adds."""
    group = groups_of(optimizer)[0]
    excused = (*saved, *left_out, *_ADDED)
    lacking = [key for key, value in group.items() if _is_number(value) and key not in excused]
    foreign = sorted(set(saved) - set(group) - set(_ADDED))
    if lacking and foreign:
        evidence = f"it has the settings {foreign} in place of {lacking}"
        raise wrong_class_error(evidence, type(optimizer))


def check_fields(optimizer: Any, saved: Collection[Any], left_out: Callable[[str], bool]) -> None:
    """For one of torch's own, which needs at least the state that it makes by default."""
    kind = next(k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim"))
    with torch.inference_mode(False), torch.device("cpu"):
        probe = torch.zeros(2, 2, requires_grad=True)
        ones = torch.ones(2, 2)
        probe.grad = ones.to_sparse() if kind is torch.optim.SparseAdam else ones
        twin = kind([probe])
        twin.step()
    # Adafactor keeps other state for a vector.
    needed = set() if "row_var" in twin.state[probe] else set(twin.state[probe]) - {"step"}
    if lacking := sorted(field for field in needed - set(saved) if not left_out(field)):
        raise wrong_class_error(f"it has no {lacking}", type(optimizer))
