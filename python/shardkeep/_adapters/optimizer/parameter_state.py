"""Saves and loads what an optimizer keeps for one parameter.

A parameter's entry has fields. An elementwise field, such as Adam's "exp_avg", has the parameter's
shape and is sharded like it. Other fields, such as "step", are not. The optimizer's `adapter` calls
`capture_state`, and its `load` makes a `ParameterLoad` for each parameter.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._adapters.optimizer.placements import SavedLayouts, note_layouts
from shardkeep._adapters.optimizer.tables import OptimizerTables
from shardkeep._adapters.templates import Keys, SavedNode
from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._extension import core
from shardkeep._introspection import is_dtensor, local_of
from shardkeep._models.parameters import Member, SteppedTensor
from shardkeep._state.adapter import BLANK, Note
from shardkeep._state.context import CallContext
from shardkeep._state.tensors import dtensor_like, unwrap
from shardkeep._values.codec import dtype_named

Fields = dict[Any, Any]
# The scalar fields of torch's optimizers. For a scalar parameter, only their names tell them from
# elementwise fields.
_COUNTS = ("step", "mu_product", "eta", "mu")
# The elementwise fields of torch's optimizers.
_ELEMENTWISE = frozenset(
    (
        *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
        *("momentum_buffer", "prev", "square_avg", "step_size", "sum", "variance"),
    )
)
# An entry that is no dict, such as a bare tensor, is saved as a dict with this one field.
_ONLY_FIELD = "__value__"


def _is_held(stepped: SteppedTensor) -> bool:
    """Whether this rank holds any of the parameter.

    FSDP1 does not step a parameter on a rank that holds none of it. That rank's "step" would lag
    behind, so it neither saves nor loads the parameter's state.
    """
    return stepped.shard is None or stepped.shard.numel() > 0


def _fields_of(entry: Any) -> Fields:
    if entry is None or type(entry) is dict or isinstance(entry, Mapping):
        return dict(entry or {})
    return {_ONLY_FIELD: entry}


def capture_state(
    stepped: SteppedTensor, entry: Any, root: Keys, notes: list[Note], is_stock: bool
) -> dict[str, Fields]:
    """The fields of one table `entry`, under each name of the parameters in `stepped`.

    The engine stores a tied parameter's tensors only once. `root` is the table's path, for the
    notes that this adds to `notes`.
    """
    fields = _fields_of(entry)
    if not _is_held(stepped) or not (fields or (entry is not None and not is_stock)):
        return {}
    if stepped.shard is None:
        names, like = stepped.members[0].names, stepped.parameter
        is_plain = is_stock and all(type(value) is torch.Tensor for value in fields.values())
        if is_plain and not is_dtensor(like):
            return dict.fromkeys(names, fields)
        return {name: note_layouts(fields, like, (*root, name), notes) for name in names}
    flat = {f for f, value in fields.items() if isinstance(value, torch.Tensor) and value.dim() > 0}
    for field in flat:
        if fields[field].shape != stepped.shard.shape:
            raise UnsupportedError(f"under FSDP1, {field!r} must have the shape of its parameter")
    state: dict[str, Fields] = {}
    for member in stepped.members:
        own = {f: member.part_of(v) if f in flat else v for f, v in fields.items()}
        state |= dict.fromkeys(member.names, own)
    return state


class SavedTable:
    """An index of the tensors that were saved in the table at `root`."""

    def __init__(self, saved: core.Saved, tensors: Sequence[core.SavedTensor], root: Keys) -> None:
        self.saved = saved
        self.root = root
        # The saved tensors by parameter and field. None marks a field that is a container of
        # tensors.
        self.fields: defaultdict[Any, dict[Any, core.SavedTensor | None]] = defaultdict(dict)
        depth, prefix = len(root), ".".join(root) + "."
        for tensor in tensors:
            if len(path := tensor.path) > depth + 1 and path[:depth] == root:
                name, field, *deeper = path[depth:]
                self.fields[name][field] = None if deeper else tensor
            elif len(path) <= depth and tensor.name.startswith(prefix):
                # A flat format, such as safetensors, has only dotted names to split.
                name, _, field = tensor.name.removeprefix(prefix).rpartition(".")
                self.fields[name][field] = tensor


class ParameterLoad:
    """The load of one stepped tensor's entry in one table.

    Making it builds `template`, and must happen outside inference mode. After the load, `restored`
    gives the entry.
    """

    def __init__(
        self,
        stepped: SteppedTensor,
        keys: Sequence[Sequence[Any]],
        live: Any,
        table: SavedTable,
        call: CallContext,
        layouts: SavedLayouts,
        optimizer: OptimizerTables,
    ) -> None:
        """`keys` has, for each member of `stepped`, the keys that its state may be saved under.

        `live` is the entry that the optimizer has now, or None.
        """
        self._stepped = stepped
        self._keys = keys
        self._live = _fields_of(live)
        self._table = table
        self._call = call
        self._layouts = layouts
        self._like = stepped.parameter if stepped.shard is None else stepped.shard
        self._is_stock = optimizer.is_stock
        # An optimizer of torch casts floating state to the parameter's dtype when it is loaded, so
        # read the state in that dtype at once.
        self._casts = self._is_stock and not optimizer.sees_saved_state
        # The live fields that the load's options leave out, and that so keep their values.
        path, shown = (*table.root, keys[0][0]), table.fields.get(keys[0][0], ())
        self._kept = {
            f: v
            for f, v in self._live.items()
            if f not in shown and table.saved.leaves_out(*path, f)
        }
        # The tensor to fill for each elementwise field.
        self._made: Fields = {}
        self._fits = True
        self.template: dict[Any, Fields] = {}
        if _is_held(stepped):
            found = [
                (member, key, table.fields[key])
                for member, own in zip(stepped.members, keys, strict=True)
                for key in own
                if key in table.fields
            ]
            self._prepare(found)

    def _prepare(
        self, found: Sequence[tuple[Member, Any, Mapping[Any, core.SavedTensor | None]]]
    ) -> None:
        """Builds the template. `found` has (member, saved key, saved fields) for each match."""
        elementwise = [
            (member, field, tensor)
            for member, key, fields in found
            for field, tensor in fields.items()
            if tensor is not None and self._is_elementwise(key, field, tensor, member.shape)
        ]
        # If a field has the wrong shape, still ask for it, so that the engine reports the mismatch.
        # The parameter then keeps all its live state.
        self._fits = all(tensor.fits(member.shape) for member, _, tensor in elementwise)
        whole = len({id(member) for member, _, _ in found}) == len(self._keys)
        for _, field, tensor in elementwise:
            if field not in self._made:
                self._made[field] = self._like_parameter(field, tensor, whole)
        made = self._made
        for member, key, fields in found:
            self.template[key] = {
                f: member.part_of(made[f]) if f in made else self._other_field(key, f, tensor)
                for f, tensor in fields.items()
            }

    def _is_elementwise(
        self, key: Any, field: Any, saved: core.SavedTensor, shape: Sequence[int]
    ) -> bool:
        """Whether a saved field is to be loaded with the parameter's shape and sharding."""
        if is_lazy(self._like) or (not saved.shape and (len(shape) > 0 or field in _COUNTS)):
            return False
        if self._stepped.shard is not None:
            return True
        if not saved.may_resize and self._layouts.has_note((*self._table.root, key, field)):
            return False
        return saved.fits(shape) or (self._is_stock and field in _ELEMENTWISE)

    def _like_parameter(self, field: Any, saved: core.SavedTensor, whole: bool) -> torch.Tensor:
        """The tensor to fill for an elementwise field: the live one if it fits, or else a new one.

        `whole` says that every member of the stepped tensor has saved state.
        """
        live, like = self._live.get(field), self._like
        dtype = dtype_named(saved.dtype)
        if self._casts and dtype.is_floating_point and like.is_floating_point():
            dtype = like.dtype
        # If the load may fill only a part of the tensor, the rest must be zero.
        partly = saved.may_resize or not whole
        if self._fits and not partly and self._is_usable(live, dtype):
            return live
        device = self._call.materializer.device_of(like)
        local = local_of(like)
        if unwrap(local) is None:
            # The parameter is made of several tensors, as a quantized one is. Its state is dense.
            dense = torch.zeros(local.shape, dtype=dtype, device=device)
            return dtensor_like(like, dense) if is_dtensor(like) else dense
        make = torch.zeros_like if partly or self._stepped.shard is not None else torch.empty_like
        return make(like.detach(), dtype=dtype, device=device)

    def _is_usable(self, live: Any, dtype: torch.dtype) -> bool:
        if not isinstance(live, torch.Tensor) or live.is_meta or live.layout != torch.strided:
            return False
        local = local_of(live)
        is_alike = (live.shape, live.dtype) == (self._like.shape, dtype)
        return is_alike and unwrap(local) is not None

    def _other_field(self, key: Any, field: Any, saved: core.SavedTensor | None) -> Any:
        """The template for a field that is not elementwise, such as "step" or a factored moment."""
        if len(self._keys) > 1 or not self._fits or is_lazy(self._like):
            return BLANK
        if self.template:
            # This is a further name of a tied parameter, so reuse the tensor of its first name.
            first = next(iter(self.template.values()))
            if isinstance(first.get(field), torch.Tensor):
                return first[field]
        path = (*self._table.root, key, field)
        node = SavedNode(saved) if saved is not None else SavedNode.of(self._table.saved, *path)
        live = None if self.template else self._live.get(field)
        return self._layouts.template(node or SavedNode(), live, path, self._like, is_own=True)

    def restored(self, state: Mapping[Any, Fields], settings: Mapping[str, Any]) -> Any:
        """The parameter's new entry, from the loaded table `state`. None if it is to have none."""
        has_settings = any(n in settings for member in self._stepped.members for n in member.names)
        fields = self._restored_fields(state, has_settings)
        if not fields:
            return next((state[k] for own in self._keys for k in own if state.get(k) == {}), None)
        return fields.get(_ONLY_FIELD, fields)

    def _restored_fields(self, state: Mapping[Any, Fields], has_settings: bool) -> Fields:
        found = [key for own in self._keys for key in own if state.get(key)]
        # A parameter that is not in the checkpoint keeps its live state. One that was saved with
        # settings but no state had not been stepped yet, and so loses its live state.
        if not self._fits or not (found or has_settings):
            return self._live
        if not found or not _is_held(self._stepped):
            return self._kept
        fields: Fields = self._layouts.for_optimizer(dict(state[found[0]])) | self._made
        for field, value in fields.items():
            # Give each parameter its own scalars. The members of an FSDP1 flat parameter are saved
            # with one shared "step", which each of them would otherwise increment.
            if type(value) is torch.Tensor and value.dim() == 0:
                fields[field] = value if value is self._live.get(field) else value.clone()
        for key in found[1:]:
            if "step" in fields and float(state[key].get("step", -1)) != float(fields["step"]):
                raise MismatchError(
                    f"{found[0]!r} and {key!r} were saved at different steps, and are now tied, "
                    "or flattened by FSDP1 without use_orig_params=True"
                )
        return self._kept | fields
