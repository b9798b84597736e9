"""What an optimizer keeps for one parameter: tensors that are sharded like it, and the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._fsdp import Member, Stepped
from shardkeep._kinds import is_dtensor, leaves
from shardkeep._native import core
from shardkeep._objects import BLANK
from shardkeep._stand_ins import StandIns
from shardkeep._values import dtype_named

Fields = dict[Any, Any]
# The counts of torch's optimizers. For a scalar parameter they look like its moments.
_COUNTS = ("step", "mu_product", "eta", "mu")


def _is_held(stepped: Stepped) -> bool:
    """FSDP1 does not step a parameter of which this rank has no part, so its count would lag."""
    return stepped.shard is None or stepped.shard.numel() > 0


def _is_reduced(saved: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether it is the parameter's shape but for ones, as with Adafactor's rows and columns."""
    return len(saved) == len(shape) and all(s in (1, n) for s, n in zip(saved, shape, strict=True))


def capture_state(stepped: Stepped, fields: Fields | None) -> dict[str, Fields]:
    """Under every name of the model's parameters. That of a tied one is still stored once."""
    if not fields or not _is_held(stepped):
        return {}
    if stepped.shard is None:
        return dict.fromkeys(stepped.members[0].names, fields)
    flat = {f for f, value in fields.items() if isinstance(value, torch.Tensor) and value.dim() > 0}
    for field in flat:
        if fields[field].shape != stepped.shard.shape:
            raise UnsupportedError(f"under FSDP1, {field!r} must have the shape of its parameter")
    state: dict[str, Fields] = {}
    for member in stepped.members:
        own = {f: member.part_of(v) if f in flat else v for f, v in fields.items()}
        state |= dict.fromkeys(member.names, own)
    return state


class SavedState:
    """The tensors that were saved for an optimizer."""

    def __init__(self, saved: core.Saved) -> None:
        self.leaves_out = saved.leaves_out
        #: By parameter and field, with None for a field whose tensors lie deeper.
        self.fields: defaultdict[Any, dict[Any, core.SavedTensor | None]] = defaultdict(dict)
        for tensor in saved.tensors():
            if len(path := tensor.path) > 2 and path[0] == "state":
                self.fields[path[1]][path[2]] = tensor if len(path) == 3 else None
            elif tensor.name.startswith("state."):
                # A flat format has only dotted names.
                name, _, field = tensor.name.removeprefix("state.").rpartition(".")
                self.fields[name][field] = tensor


class Moments:
    """One parameter's part in a load."""

    def __init__(
        self,
        stepped: Stepped,
        keys: Sequence[Sequence[Any]],
        live: Fields | None,
        saved: SavedState,
        stand_ins: StandIns,
        optimizer: Any,
    ) -> None:
        """`keys` has, for each member, those that its state may have been saved under."""
        self._stepped = stepped
        self._keys = keys
        self._live = live or {}
        self._stand_ins = stand_ins
        self._like = stepped.parameter if stepped.shard is None else stepped.shard
        # Of torch's own it is known what they keep. LBFGS keeps all under its first parameter.
        self._is_stock = type(optimizer).step.__module__.startswith(
            "torch.optim."
        ) and not isinstance(optimizer, torch.optim.LBFGS)
        self._kept = {
            f: v for f, v in self._live.items() if saved.leaves_out("state", keys[0][0], f)
        }
        self._made: Fields = {}
        self._fits = True
        self.template: dict[Any, Fields] = {}
        if _is_held(stepped):
            found = [
                (member, key, saved.fields[key])
                for member, own in zip(stepped.members, keys, strict=True)
                for key in own
                if key in saved.fields
            ]
            with torch.inference_mode(False):
                self._prepare(found)

    def _prepare(
        self, found: Sequence[tuple[Member, Any, Mapping[Any, core.SavedTensor | None]]]
    ) -> None:
        elementwise = [
            (member, field, tensor)
            for member, _, fields in found
            for field, tensor in fields.items()
            if tensor is not None and self._is_elementwise(field, tensor, member.shape)
        ]
        # State that cannot be loaded whole is still asked for, to be reported, but is not used.
        self._fits = all(tensor.fits(member.shape) for member, _, tensor in elementwise)
        whole = len({id(member) for member, _, _ in found}) == len(self._keys)
        for _, field, tensor in elementwise:
            if field not in self._made:
                self._made[field] = self._like_parameter(field, tensor, whole)
        for member, key, fields in found:
            self.template[key] = {
                f: member.part_of(self._made[f]) if f in self._made else self._other(f, tensor)
                for f, tensor in fields.items()
            }

    def _is_elementwise(self, field: Any, saved: core.SavedTensor, shape: Sequence[int]) -> bool:
        if is_lazy(self._like) or (not saved.shape and (len(shape) > 0 or field in _COUNTS)):
            return False
        if self._stepped.shard is not None:
            return True
        return saved.fits(shape) or (self._is_stock and not _is_reduced(saved.shape, shape))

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
        make = torch.zeros_like if partly or self._stepped.shard is not None else torch.empty_like
        return make(like.detach(), dtype=dtype, device=self._stand_ins.device_of(like))

    def _other(self, field: Any, saved: core.SavedTensor | None) -> Any:
        live, like = self._live.get(field), self._like
        if saved is None:
            # Only a tensor that is there can say how to shard what lies deeper.
            return live if any(is_dtensor(leaf) for _, leaf in leaves(live)) else BLANK
        if len(self._keys) > 1 or not self._fits:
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

    def restored(self, state: Mapping[Any, Fields], has_settings: bool) -> Fields:
        """The fields that the parameter is to have, from the loaded state of all parameters."""
        found = [key for own in self._keys for key in own if state.get(key)]
        # What was saved without state loses its own. What was not saved at all keeps it.
        if not self._fits or not (found or has_settings):
            return self._live
        if not found or not _is_held(self._stepped):
            return self._kept
        fields = {f: v for f, v in state[found[0]].items() if v is not BLANK} | self._made
        for field, value in fields.items():
            # The members of a flat parameter are saved with one count, and must not load with one.
            if isinstance(value, torch.Tensor) and value.dim() == 0:
                fields[field] = value if value is self._live.get(field) else value.clone()
        for key in found[1:]:
            if "step" in fields and float(state[key].get("step", -1)) != float(fields["step"]):
                raise MismatchError(
                    f"{found[0]!r} and {key!r} were saved at different steps, and are now tied, "
                    "or flattened by FSDP1 without use_orig_params=True"
                )
        return self._kept | fields
