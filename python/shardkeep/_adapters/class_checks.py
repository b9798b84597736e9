"""Refuses the state of another algorithm, such as SGD's state in an Adam optimizer.

load_state_dict would accept such state, and training would then fail or go wrong. The optimizer and
scheduler adapters call these checks before anything is loaded.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from shardkeep._errors import MismatchError
from shardkeep._models.frameworks import groups_of
from shardkeep._values.user_classes import KnownClasses

# The parts of a lowercased class name that mark a variant of one algorithm. Without them, Adam,
# FusedAdam and AdamW8bit are all "adam".
_VARIANT = re.compile(r"_|fused|paged|cpu|deepspeed|distributed|(?<=adam)w|\d+bit|fp\d+")
# Base classes that unrelated optimizers or schedulers have in common.
_GENERAL = frozenset(("object", "abc", "generic", "optimizer", "lrscheduler", "baseoptimizer"))
# The settings that schedulers add to the groups of any optimizer.
_ADDED = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def _algorithms(names: Iterable[str]) -> set[str]:
    """The algorithms that class names stand for: "torch.optim.adamw:AdamW" gives "adam"."""
    return {_VARIANT.sub("", re.split("[:.]", name)[-1].lower()) for name in names} - _GENERAL


def is_same_algorithm(saved: str, live: type, classes: KnownClasses) -> bool:
    """True if the class named `saved` and the class `live` are variants, or one extends the other.

    Raises MismatchError if they are known to be unrelated. Returns False if that cannot be told,
    because the program lacks the saved class.
    """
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
    """The error for saved state that `evidence` shows to be of no use to the class `live`."""
    return MismatchError(
        f"{evidence}, and is of no use to a {live.__name__}. To start this one afresh, leave it "
        "out of the state or name it in `drop`"
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, float | int | tuple) and not isinstance(value, bool)


def check_settings(optimizer: Any, saved: Collection[str], left_out: Collection[str]) -> None:
    """Raises if the `saved` settings and the optimizer's each have a name that the other lacks.

    A difference in one direction is accepted, since a newer release of an optimizer adds settings.
    `left_out` has the settings that the load's options exclude.
    """
    group = groups_of(optimizer)[0]
    excused = (*saved, *left_out, *_ADDED)
    lacking = [key for key, value in group.items() if _is_number(value) and key not in excused]
    foreign = sorted(set(saved) - set(group) - set(_ADDED))
    if lacking and foreign:
        evidence = f"it has the settings {foreign} in place of {lacking}"
        raise wrong_class_error(evidence, type(optimizer))


def check_fields(optimizer: Any, saved: Collection[Any], left_out: Callable[[str], bool]) -> None:
    """Raises if the `saved` fields lack one that an optimizer of torch needs, such as "exp_avg".

    The needed fields are found by stepping a tiny optimizer of the same class, with default
    settings. `left_out` tells whether the load's options exclude a field.
    """
    kind = next(k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim"))
    with torch.inference_mode(False), torch.device("cpu"):
        probe = torch.zeros(2, 2, requires_grad=True)
        ones = torch.ones(2, 2)
        probe.grad = ones.to_sparse() if kind is torch.optim.SparseAdam else ones
        twin = kind([probe])
        twin.step()
    # Adafactor's fields depend on the parameter's shape, so the probe shows nothing about them.
    needed = set() if "row_var" in twin.state[probe] else set(twin.state[probe]) - {"step"}
    if lacking := sorted(field for field in needed - set(saved) if not left_out(field)):
        raise wrong_class_error(f"it has no {lacking}", type(optimizer))
