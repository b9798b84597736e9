"""Builds templates for objects that receive their state through load_state_dict.

A template is the tree that a load fills. An object's current state_dict will not do as one, since
the saved state may have more keys, longer lists or other shapes. So the template takes its
structure from the checkpoint, and reuses live tensors where they fit. The adapters for stateful
objects, schedulers and modules' extra state use `TemplateBuilder`.
"""

import collections
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._extension import core
from shardkeep._introspection import is_config, is_dtensor, is_stateful, leaves
from shardkeep._state.adapter import BLANK, Remarks
from shardkeep._state.context import CallContext
from shardkeep._state.markers import holds_live_parts
from shardkeep._values.codec import CLASS_KEY, dtype_named
from shardkeep._values.user_classes import attributes_of, copy_with, family_of
from shardkeep._versions import attach, is_versioned

Keys = tuple[Any, ...]
# How the state_dict key for a module's `get_extra_state` ends.
EXTRA_STATE = "_extra_state"
# load_state_dict gets a copy of each live tensor of up to this many bytes, because an object may
# reset its own tensors before it reads the ones that it is given.
_SMALL = 1 << 16


@dataclass
class SavedNode:
    """The structure of a saved subtree, without data. A plain value is an empty node."""

    tensor: core.SavedTensor | None = None
    children: dict[Any, "SavedNode"] = field(default_factory=dict)
    # dict, list or tuple.
    kind: type = dict

    @classmethod
    def of(cls, saved: core.Saved, *path: Any, only_own: bool = False) -> "SavedNode | None":
        """The subtree that was saved at `path`, or None if there is none."""
        root = None
        for steps, tensor in saved.leaves(*path, only_own=only_own):
            node = root = root or cls()
            for step in steps:
                if isinstance(step, tuple):
                    step, node.kind = step[0], tuple if step[1] else list
                if step not in node.children:
                    node.children[step] = cls()
                node = node.children[step]
            node.tensor = tensor
        return root

    def child(self, key: Any) -> "SavedNode | None":
        """The child at `key`, or at `str(key)`, since DCP saves every key as a string."""
        return self.children.get(key) or self.children.get(str(key))

    def is_sequence(self) -> bool:
        """Whether this is a list or a tuple with all its positions saved."""
        return self.kind is not dict and self.children.keys() == set(range(len(self.children)))


class TemplateBuilder:
    """Makes one object's template, so that load_state_dict gets what torch.load would give it.

    A live tensor with the saved shape and dtype stays in the template, and is filled in place.
    Containers are copied, since load_state_dict may clear the object's own before it reads what it
    was given.
    """

    def __init__(self, call: CallContext, saved: core.Saved, remarks: Remarks, *root: str) -> None:
        """`root` is the key of a module's extra state, which must load exactly as it was saved.

        Other objects give no `root`.
        """
        self._call = call
        self._saved = saved
        self._remarks = remarks
        self._root = root
        self._exact = bool(root)
        self._outline = SavedNode.of(saved, *root, only_own=True)
        self._notes = [] if root else saved.notes()
        # The ids of the object's own tensors that the template reuses.
        self._kept: set[int] = set()
        remarks.takes_only_own = True

    def template(self, live: Any) -> Any:
        """The template for an object whose state_dict is now `live`."""
        return self._follow(self._outline, live, self._root)

    def as_torch_load(self, loaded: Any) -> Any:
        """Turns the filled template into the argument for load_state_dict."""
        return attach(self._as_saved(self._outline, loaded), self._notes)

    def _as_saved(self, node: SavedNode | None, value: Any) -> Any:
        """Puts dict keys into their saved order, and copies small live tensors."""
        if type(value) is torch.Tensor:
            is_small = id(value) in self._kept and value.nbytes <= _SMALL
            return value.clone() if is_small and not value.requires_grad else value
        if node is None or not node.children or is_versioned(value):
            return value
        if type(value) in (list, tuple):
            return type(value)(self._as_saved(node.child(i), item) for i, item in enumerate(value))
        if not isinstance(value, dict) or is_stateful(value):
            return value
        places = {str(key): place for place, key in enumerate(node.children)}
        for key in sorted(value, key=lambda key: places.get(str(key), len(places))):
            value[key] = self._as_saved(node.child(key), value.pop(key))
        if type(state := value.get("state")) is dict and "param_groups" in value:
            # DCP saves an optimizer's parameter positions as strings. torch would ignore state
            # under such keys, so make them integers again.
            listed = [key for _, key in leaves(value["param_groups"]) if type(key) is int]
            positions = {str(key): key for key in listed}
            value["state"] = {positions.get(key, key): own for key, own in state.items()}
        return value

    def _follow(self, node: SavedNode | None, live: Any, path: Keys) -> Any:
        """The template for the value `live` at `path`, where `node` was saved."""
        if type(live) is not torch.Tensor and is_stateful(live):
            return live
        if isinstance(live, Mapping) and not is_config(live):
            return self._mapping(node, live, path)
        if type(live) in (list, tuple):
            return self._sequence(node, live, path)
        if isinstance(live, torch.Tensor):
            return live if node is None else self._tensor(node, live)
        if family_of(live) not in ("dataclass", "namedtuple"):
            return live
        fields = {
            name: self._follow(child, value, (*path, name))
            for name, value in attributes_of(live).items()
            if node is not None and (child := node.child(name)) is not None
        }
        return copy_with(live, fields)

    def _mapping(self, node: SavedNode | None, live: Any, path: Keys) -> Any:
        own = copy.copy(live) if isinstance(live, dict) else dict(live)
        if is_versioned(live):
            return own
        children = {} if node is None else node.children
        if node is not None and not holds_live_parts(live):
            if node.kind is not dict or CLASS_KEY in children:
                return BLANK
            if not children:
                return BLANK if type(live) is dict or _holds_tensors(live) else own
        for key, value in live.items():
            child = None if node is None else node.child(key)
            if child is None and children and self._may_lack(path, key, value):
                del own[key]
            else:
                own[key] = self._follow(child, value, (*path, key))
        # Ask for the saved keys that the object lacks. An empty mapping below the root need not
        # ask, since the load replaces it with all that was saved there.
        if own or not path:
            known = {str(key) for key in live}
            self._remarks.spare += [(*path, key) for key in children if str(key) not in known]
        return own

    def _may_lack(self, path: Keys, key: Any, value: Any) -> bool:
        """Whether to drop a live key that was not saved, instead of reporting it missing.

        Nested dicts often hold data, such as counts by label, whose keys come and go. A tensor
        under a string key is more likely a weight, and so is reported.
        """
        is_content = bool(path) and (type(key) is int or not _holds_tensors(value))
        return (self._exact or is_content) and self._is_unsaved(*path, key)

    def _is_unsaved(self, *path: Any) -> bool:
        return not self._saved.has(*path) and not self._saved.leaves_out(*path)

    def _sequence(self, node: SavedNode | None, live: Any, path: Keys) -> Any:
        """The template for a list or a tuple. One with tensors takes the saved length."""
        if node is None or not _holds_tensors(live):
            return type(live)(self._follow(None, item, (*path, i)) for i, item in enumerate(live))
        is_replaced = not node.children or (node.kind is dict and self._exact)
        if is_replaced and not holds_live_parts(live):
            return BLANK
        if not node.children:
            return live
        count = len(node.children) if node.is_sequence() else len(live)
        while count < len(live) and self._saved.leaves_out(*path, count):
            count += 1
        items = [*live[:count], *[None] * (count - len(live))]
        items = [self._follow(node.child(i), item, (*path, i)) for i, item in enumerate(items)]
        return (node.kind if node.is_sequence() else type(live))(items)

    def _tensor(self, node: SavedNode, live: Any) -> Any:
        """The template for a live tensor: the tensor itself, a new tensor, or BLANK.

        The live tensor stays if it can be filled in place, or if the engine is to report it as
        mismatched.
        """
        saved = node.tensor
        if saved is None:
            is_composite = CLASS_KEY in node.children and hasattr(live, "__tensor_flatten__")
            return live if is_composite or is_dtensor(live) else BLANK
        is_ordinary = type(live) is torch.Tensor or is_dtensor(live)
        if isinstance(live, torch.nn.Parameter) or not is_ordinary:
            return live
        dtype = dtype_named(saved.dtype)
        if live.layout != torch.strided or live.is_quantized:
            return BLANK
        device = self._call.materializer.device_of(live)
        with torch.inference_mode(False):
            if not saved.fits(live.shape):
                if is_dtensor(live) or (self._saved.forgives_mismatch and not self._exact):
                    return live
                return torch.empty(saved.shape, dtype=dtype, device=device)
            if live.is_meta:
                return torch.zeros_like(live, dtype=dtype, device=device)
            # Filling in place would be wrong for a tensor whose elements share memory, or that the
            # template already has under another name.
            is_expanded = 0 in live.stride() and live.numel() > 1
            if live.dtype != dtype or is_expanded or id(live) in self._kept:
                return live.detach().to(dtype, copy=True).contiguous()
        self._kept.add(id(live))
        return live


def _holds_tensors(value: Any) -> bool:
    return holds_live_parts(value) or any(
        isinstance(leaf, torch.Tensor | collections.deque) for _, leaf in leaves(value)
    )
