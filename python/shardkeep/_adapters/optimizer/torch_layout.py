"""Matches an optimizer's parameters with a checkpoint of torch's own `optimizer.state_dict()`.

That layout is {"state": {0: {...}}, "param_groups": [{"lr": ..., "params": [0]}]}. DCP has names in
place of the positions. `OptimizerLoad` makes a `TorchLayout` if the checkpoint has "param_groups".
"""

from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep._adapters.optimizer.tables import settings_of
from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._extension import core
from shardkeep._models.frameworks import groups_of
from shardkeep._models.parameters import SteppedTensor
from shardkeep._models.plain_names import without_wrappers

_GROUPS = "param_groups"


class TorchLayout:
    """Finds each live parameter's saved position: by "param_names" if saved, and else by order."""

    def __init__(
        self, saved: core.Saved, optimizers: Sequence[Any], stepped: Mapping[int, SteppedTensor]
    ) -> None:
        groups = [group for optimizer in optimizers for group in groups_of(optimizer)]
        self._stepped = [stepped[id(p)] for group in groups for p in group["params"]]
        self._own_names = [name for group in groups for name in group.get("param_names", ())]
        self._saved_names: list[str] = []
        # The names of the settings in any saved group.
        self.settings = {
            str(step).rpartition(".")[2]
            for steps, _ in saved.leaves(_GROUPS)
            for step in steps[-1:]
            if not isinstance(step, tuple)
        }
        # The number of parameters that were saved by position, if that is known.
        self._count: int | None = None
        for path, told in saved.tell(_GROUPS):
            if path[-1:] == ("param_names",):
                self._saved_names += told
            elif not path and isinstance(told, list) and all(type(g) is dict for g in told):
                self._saved_names += [n for group in told for n in group.get("param_names", ())]
                self.settings |= {key for group in told for key in group}
                listed = [key for group in told for key in group.get("params", ())]
                if listed and all(type(key) is int for key in listed):
                    self._count = len(listed)
        self.settings -= {"params", "param_names"}
        # The saved position of each parameter, by its first name. Empty if the state is saved by
        # name.
        self.positions: dict[str, int] = {}
        if self._count is not None:
            self.number_parameters()

    def _by_name(self) -> list[int] | None:
        """The saved position of each live parameter, according to the saved "param_names".

        None if those names are absent or ambiguous, or agree with the live order.
        """
        saved = {without_wrappers(str(name)): i for i, name in enumerate(self._saved_names)}
        candidates = [list(own.members[0].names) for own in self._stepped]
        if len(self._own_names) == len(candidates):
            candidates = [[own, *c] for own, c in zip(self._own_names, candidates, strict=True)]
        plain = (map(without_wrappers, names) for names in candidates)
        found = [next((saved[n] for n in names if n in saved), None) for names in plain]
        has_repeats = len(saved) < len(self._saved_names)
        if has_repeats or all(at in (None, i) for i, at in enumerate(found)):
            return None
        for names, at in zip(candidates, found, strict=True):
            if at is None:
                raise MismatchError(
                    f"its parameters were saved in another order, and without {names[0]!r}"
                )
        return [at for at in found if at is not None]

    def number_parameters(self) -> None:
        """Fills `positions`, for a checkpoint whose state is keyed by position."""
        if any(len(stepped.members) > 1 for stepped in self._stepped):
            raise UnsupportedError(
                "it was saved by position, which FSDP1 keeps only with use_orig_params=True"
            )
        order = self._by_name()
        if order is None and self._count not in (None, len(self._stepped)):
            raise MismatchError(
                f"it was saved by position, with {self._count} parameters, and has "
                f"{len(self._stepped)}"
            )
        self.positions = {
            stepped.members[0].names[0]: i if order is None else order[i]
            for i, stepped in enumerate(self._stepped)
        }

    def settings_by_name(self, groups: Any) -> dict[str, Any]:
        """The settings of each parameter by name, from the loaded "param_groups"."""
        settings: dict[Any, Any] = {}
        for key, group in groups.items() if isinstance(groups, dict) else enumerate(groups):
            if isinstance(key, str):
                # DCP's flatten_optimizer_state_dict has keys such as "head.weight.lr".
                name, _, setting = key.rpartition(".")
                settings.setdefault(name, {})[setting] = group
            else:
                settings |= dict.fromkeys(group.get("params", ()), settings_of(group))
        if all(isinstance(key, str) for key in settings):
            return settings
        self._count = len(settings)
        self.number_parameters()
        in_order = list(settings.values())
        return {name: in_order[position] for name, position in self.positions.items()}
