"""The adapter for learning-rate schedulers, which `_dispatch` makes for each LRScheduler."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardkeep._adapters.class_checks import is_same_algorithm, wrong_class_error
from shardkeep._adapters.templates import TemplateBuilder
from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._models.frameworks import groups_of, strip_framework
from shardkeep._state.adapter import BLANK, CLASS_TOPIC, Adapter
from shardkeep._state.context import CallContext
from shardkeep._state.markers import holds_live_parts
from shardkeep._values.user_classes import name_of


def _classes_in(scheduler: Any) -> list[type]:
    """The scheduler's class, and those of the schedulers inside it, as in a SequentialLR."""
    inner = getattr(scheduler, "_schedulers", ())
    return [type(scheduler), *(kind for each in inner for kind in _classes_in(each))]


def _settings(names: Any) -> set[str]:
    """The public names among the keys of a scheduler's state, by which its class can be told."""
    return {str(name) for name in names if not str(name).startswith("_")} - {"verbose"}


def _with_counters(loaded: Any, live: Any) -> Any:
    """Restores Counters, such as MultiStepLR's milestones, which DCP saves with string keys."""
    if isinstance(live, Counter) and type(loaded) is dict:
        return Counter({int(step): count for step, count in loaded.items()})
    if type(live) is dict and type(loaded) is dict:
        return {key: _with_counters(value, live.get(key)) for key, value in loaded.items()}
    if type(live) is list and type(loaded) is list and len(live) == len(loaded):
        return [_with_counters(*pair) for pair in zip(loaded, live, strict=True)]
    return loaded


class SchedulerAdapter(Adapter):
    """Saves a scheduler's state_dict. A load also gives its optimizer the saved rates.

    Keys that were not saved keep their live values, since a scheduler of the C++ API saves only its
    step count and its rates.
    """

    is_scheduler = True

    def __init__(self, call: CallContext, scheduler: Any) -> None:
        self._call = call
        self._scheduler = scheduler

    def capture(self) -> Any:
        names = [name_of(kind) for kind in _classes_in(self._scheduler)]
        self.remarks.notes = [((), CLASS_TOPIC, names)]
        return self._scheduler.state_dict()

    def prepare(self, saved: core.Saved) -> Any:
        self._check_class(saved)
        # Remember the list of groups. An optimizer's load_state_dict replaces that list, which
        # tells `_set_rates` that the optimizer was loaded too.
        optimizer = strip_framework(getattr(self._scheduler, "optimizer", None))
        self._groups = None if optimizer is None else groups_of(optimizer)
        live = self._scheduler.state_dict()
        if not holds_live_parts(live):
            return BLANK
        # The state holds live objects, such as the scheduler that follows a warm-up, so it cannot
        # be replaced whole.
        return TemplateBuilder(self._call, saved, self.remarks).template(live)

    def _check_class(self, saved: core.Saved) -> None:
        """Refuses another kind of scheduler's state, by its saved classes or else by its keys."""
        own = _classes_in(self._scheduler)
        # Ranks may have saved different classes under one key, each with its own note. Each rank
        # gets its own state back, so one matching note is enough.
        noted = [names for at, topic, names in saved.notes() if not at and topic == CLASS_TOPIC]
        if [name_of(kind) for kind in own] in noted:
            return
        for names in noted[:1]:
            pairs = zip(names, own, strict=False)
            known = [is_same_algorithm(str(name), kind, self._call.classes) for name, kind in pairs]
            if len(names) != len(own):
                raise wrong_class_error(f"it has {len(names) - 1} schedulers", own[0])
            if all(known):
                return
        theirs = _settings(str(steps[0]).partition(".")[0] for steps, _ in saved.leaves() if steps)
        ours = _settings(self._scheduler.state_dict())
        if theirs - ours and any(not saved.leaves_out(name) for name in ours - theirs):
            raise wrong_class_error(f"it has {sorted(theirs - ours)}", own[0])

    def restore(self, loaded: Any) -> None:
        if loaded is BLANK:
            return
        if not isinstance(loaded, Mapping):
            raise MismatchError("what was saved is not the state of a scheduler")
        live = self._scheduler.state_dict()
        self._scheduler.load_state_dict({**live, **_with_counters(loaded, live)})
        if "_last_lr" in loaded and self._groups is not None:
            self._call.after_load.append(lambda: self._set_rates(loaded["_last_lr"]))

    def _set_rates(self, rates: Sequence[Any]) -> None:
        """Gives the optimizer the scheduler's last rates, unless it has loaded its own.

        Many schedulers compute the next rate from the optimizer's current one. If the optimizer has
        loaded its rates, this only checks that its groups are in the saved order.
        """
        optimizer = strip_framework(self._scheduler.optimizer)
        groups = groups_of(optimizer)
        # Fewer rates than groups is fine: a group may have been added after the last step.
        if len(rates) > len(groups):
            raise MismatchError(
                f"the scheduler was saved with {len(rates)} parameter groups, and its optimizer "
                f"has {len(groups)}"
            )
        if self._call.has_rates.get(id(optimizer), groups is not self._groups):
            for key, own in ("lr", rates), ("initial_lr", getattr(self._scheduler, "base_lrs", [])):
                ours = [float(rate) for rate in own]
                theirs = [float(group.get(key, -1)) for group in groups]
                if ours != theirs and sorted(ours) == sorted(theirs):
                    raise MismatchError(
                        "a scheduler goes by the order of its optimizer's groups, and they were "
                        "saved in another"
                    )
            return
        for group, rate in zip(groups, rates, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(float(rate))
            else:
                group["lr"] = float(rate)
