"""What an optimizer keeps for one parameter: tensors that are sharded like it, and the rest."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._fsdp import Stepped
from shardkeep._kinds import is_dtensor
from shardkeep._native import core
from shardkeep._objects import BLANK
from shardkeep._stand_ins import StandIns
from shardkeep._values import dtype_named

Fields = dict[Any, Any]


def _is_held(stepped: Stepped) -> bool:
    """FSDP1 does not step a parameter of which this rank has no part, so its count would lag."""
    return stepped.shard is None or stepped.shard.numel() > 0


def capture_state(stepped: Stepped, fields: Fields | None) -> dict[str, Fields]:
    """By the names of the model's parameters."""
    if not fields or not _is_held(stepped):
        return {}
    if stepped.shard is None:
        return {stepped.members[0].names[0]: fields}
    flat = {f for f, value in fields.items() if isinstance(value, torch.Tensor) and value.dim() > 0}
    for field in flat:
        if fields[field].shape != stepped.shard.shape:
            raise UnsupportedError(f"under FSDP1, {field!r} must have the shape of its parameter")
    return {
        member.names[0]: {f: member.part_of(v) if f in flat else v for f, v in fields.items()}
        for member in stepped.members
    }


class Moments:
    """One parameter's part in a load."""

    def __init__(
        self,
        stepped: Stepped,
        names: Sequence[str],
        live: Fields | None,
        saved: Mapping[Any, Mapping[Any, core.SavedTensor | None]],
        stand_ins: StandIns,
        optimizer: Any,
    ) -> None:
        """`saved` has the fields with tensors by parameter, with None where those lie deeper."""
        self._stepped = stepped
        self._names = names
        self._live = live or {}
        self._stand_ins = stand_ins
        self._like = stepped.parameter if stepped.shard is None else stepped.shard
        # Of torch's own it is known what they keep. LBFGS keeps all under its first parameter.
        self._is_stock = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(
            optimizer, torch.optim.LBFGS
        )
        self._made: Fields = {}
        self._fits = True
        self.template: dict[str, Fields] = {}
        if _is_held(stepped):
            self._prepare([saved.get(name, {}) for name in names])

    def _prepare(self, saved: Sequence[Mapping[Any, core.SavedTensor | None]]) -> None:
        elementwise = [
            (member, field, tensor)
            for member, fields in zip(self._stepped.members, saved, strict=True)
            for field, tensor in fields.items()
            if tensor is not None and self._is_elementwise(field, tensor, member.shape)
        ]
        # State that cannot be loaded whole is still asked for, to be reported, but is not used.
        self._fits = all(tensor.fits(member.shape) for member, _, tensor in elementwise)
        for _, field, tensor in elementwise:
            if field not in self._made:
                self._made[field] = self._like_parameter(field, tensor, all(saved))
        for member, name, fields in zip(self._stepped.members, self._names, saved, strict=True):
            if fields:
                self.template[name] = {
                    f: member.part_of(self._made[f]) if f in self._made else self._other(f, tensor)
                    for f, tensor in fields.items()
                }

    def _is_elementwise(self, field: Any, saved: core.SavedTensor, shape: Sequence[int]) -> bool:
        if field == "step" or is_lazy(self._like) or (not saved.shape and len(shape) > 0):
            return False
        if self._stepped.shard is not None:
            return bool(saved.shape) or not self._is_count(field)
        return saved.fits(shape) or (self._is_stock and not _is_reduced(saved.shape, shape))

    @staticmethod
    def _is_count(field: Any) -> bool:
        """For a scalar parameter, whose moments look the same."""
        return field in ("mu_product", "eta", "mu")

    def _like_parameter(self, field: Any, saved: core.SavedTensor, whole: bool) -> torch.Tensor:
        live, like = self._live.get(field), self._like
        # Padding, and what was not saved, start from zero.
        partly = saved.may_resize or not whole
        usable = isinstance(live, torch.Tensor) and live.shape == like.shape and not live.is_meta
        if usable and self._fits and not partly:
            return live
        dtype = dtype_named(saved.dtype)
        if self._is_stock and dtype.is_floating_point and like.is_floating_point():
            dtype = like.dtype
        make = torch.zeros_like if partly or len(self._names) > 1 else torch.empty_like
        return make(like.detach(), dtype=dtype, device=self._stand_ins.device_of(like))

    def _other(self, field: Any, saved: core.SavedTensor | None) -> Any:
        live, like = self._live.get(field), self._like
        if saved is None or len(self._names) > 1 or not self._fits:
            return BLANK
        if isinstance(live, torch.Tensor) and list(live.shape) == saved.shape and not live.is_meta:
            return live
        if not (is_dtensor(like) and _is_reduced(saved.shape, like.shape)):
            return BLANK
        tensors = import_module("torch.distributed.tensor")
        placements = [
            tensors.Replicate() if hasattr(p, "dim") and saved.shape[p.dim] == 1 else p
            for p in like.placements
        ]
        return tensors.zeros(
            saved.shape,
            dtype=dtype_named(saved.dtype),
            device_mesh=like.device_mesh,
            placements=placements,
        )

    def restored(self, state: Mapping[str, Fields], settings: Mapping[str, Any]) -> Fields:
        """The fields that the parameter is to have, from the loaded state of all parameters."""
        found = [name for name in self._names if state.get(name)]
        # What was saved without state loses its own. What was not saved at all keeps it.
        known = found or any(settings.get(name, BLANK) is not BLANK for name in self._names)
        if not self._fits or not known:
            return self._live
        if not found or not _is_held(self._stepped):
            return {}
        fields = {f: v for f, v in state[found[0]].items() if v is not BLANK} | self._made
        for field, value in fields.items():
            # The members of a flat parameter are saved with one count, and must not load with one.
            if isinstance(value, torch.Tensor) and value.dim() == 0:
                fields[field] = value if value is self._live.get(field) else value.clone()
        for name in found[1:]:
            if "step" in fields and float(state[name].get("step", -1)) != float(fields["step"]):
                raise MismatchError(
                    f"{found[0]!r} and {name!r} were saved at different steps, and FSDP1 has "
                    "flattened them into one parameter. Pass use_orig_params=True"
                )
        return fields


def _is_reduced(saved: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether it is the parameter's shape but for ones, as with Adafactor's rows and columns."""
    return len(saved) == len(shape) and all(s in (1, n) for s, n in zip(saved, shape, strict=True))
