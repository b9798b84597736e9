"""Templates that follow what was saved, for objects that are handed it through load_state_dict."""

import collections
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from shardkeep._classes import family_of
from shardkeep._kinds import is_dtensor, is_stateful, leaves
from shardkeep._native import core
from shardkeep._objects import BLANK, Remarks
from shardkeep._parts import PerRank, Sharded
from shardkeep._values import CLASS_KEY, dtype_named, is_config
from shardkeep._versions import is_versioned

if TYPE_CHECKING:
    from shardkeep._call import Call

Keys = tuple[Any, ...]
EXTRA_STATE = "_extra_state"


@dataclass
class Outline:
    """A saved subtree without its data. A plain value has neither a tensor nor children."""

    tensor: core.SavedTensor | None = None
    children: dict[Any, "Outline"] = field(default_factory=dict)
    kind: type = dict

    @classmethod
    def of(cls, saved: core.Saved, *path: Any) -> "Outline | None":
        root = None
        for steps, tensor in saved.leaves(*path):
            node = root = root or cls()
            for step in steps:
                if isinstance(step, tuple):
                    step, node.kind = step[0], tuple if step[1] else list
                if step not in node.children:
                    node.children[step] = cls()
                node = node.children[step]
            node.tensor = tensor
        return root

    def child(self, key: Any) -> "Outline | None":
        """DCP makes a string of any key."""
        return self.children.get(key) or self.children.get(str(key))

    def is_sequence(self) -> bool:
        return self.kind is not dict and self.children.keys() == set(range(len(self.children)))


def has_layout(value: Any) -> bool:
    """Whether a part of it says how it lies on the ranks, which no checkpoint can."""
    return any(
        is_dtensor(leaf) or isinstance(leaf, Sharded | PerRank) or is_stateful(leaf)
        for _, leaf in leaves(value)
    )


class Follower:
    """Makes a template from an object's state_dict, so that the object gets what torch.load gives.

    Tensors that are as they were saved stay, and are filled in place. Containers are copies, since
    load_state_dict may clear the object's own before it reads what it was given.
    """

    def __init__(self, call: "Call", saved: core.Saved, remarks: Remarks, exact: bool) -> None:
        """If `exact`, a key that was not saved is taken away. Otherwise it is missing."""
        self._call = call
        self._saved = saved
        self._remarks = remarks
        self._exact = exact

    def follow(self, node: Outline | None, live: Any, path: Keys = ()) -> Any:
        if isinstance(live, Mapping) and not is_config(live):
            return self._mapping(node, live, path)
        if type(live) in (list, tuple):
            return self._sequence(node, live, path)
        if isinstance(live, torch.Tensor):
            return live if node is None else self._tensor(node, live)
        return copy.copy(live) if family_of(live) == "dataclass" else live

    def _mapping(self, node: Outline | None, live: Any, path: Keys) -> Any:
        own = copy.copy(live) if isinstance(live, dict) else dict(live)
        if is_versioned(live):
            return own
        children = {} if node is None else node.children
        if node is not None and not has_layout(live):
            if node.kind is not dict or CLASS_KEY in children:
                return BLANK
            if children and not live:
                # An empty root takes all that was saved, and may be the whole state.
                return BLANK if path else {}
            if not children:
                return BLANK if type(live) is dict or _holds_tensors(live) else own
        for key, value in live.items():
            child = None if node is None else node.child(key)
            if child is None and self._exact and children and self._is_unsaved(*path, key):
                del own[key]
            else:
                own[key] = self.follow(child, value, (*path, key))
        if children and not own:
            return BLANK
        known = {str(key) for key in live}
        self._remarks.spare += [(*path, key) for key in children if str(key) not in known]
        return own

    def _is_unsaved(self, *path: Any) -> bool:
        return not self._saved.has(*path) and not self._saved.leaves_out(*path)

    def _sequence(self, node: Outline | None, live: Any, path: Keys) -> Any:
        if node is None or not _holds_tensors(live):
            return type(live)(self.follow(None, item, (*path, i)) for i, item in enumerate(live))
        if not has_layout(live) and (not node.children or (node.kind is dict and self._exact)):
            return BLANK
        if not node.children:
            return live
        count = len(node.children) if node.is_sequence() else len(live)
        while count < len(live) and not self._is_unsaved(*path, count):
            count += 1
        items = [*live[:count], *[None] * (count - len(live))]
        items = [self.follow(node.child(i), item, (*path, i)) for i, item in enumerate(items)]
        return (node.kind if node.is_sequence() else type(live))(items)

    def _tensor(self, node: Outline, live: Any) -> Any:
        saved = node.tensor
        if saved is None:
            is_composite = CLASS_KEY in node.children and hasattr(live, "__tensor_flatten__")
            return live if is_composite or is_dtensor(live) else BLANK
        if isinstance(live, torch.nn.Parameter) or not (
            type(live) is torch.Tensor or is_dtensor(live)
        ):
            return live
        dtype = dtype_named(saved.dtype)
        if live.layout != torch.strided or live.is_quantized:
            return BLANK
        device = self._call.stand_ins.device_of(live)
        with torch.inference_mode(False):
            if not saved.fits(live.shape):
                if is_dtensor(live) or (self._saved.forgives_mismatch and not self._exact):
                    return live
                return torch.empty(saved.shape, dtype=dtype, device=device)
            if live.is_meta:
                return torch.zeros_like(live, dtype=dtype, device=device)
            if live.dtype != dtype or (0 in live.stride() and live.numel() > 1):
                return live.detach().to(dtype).contiguous()
        return live


def follow_extra_state(
    call: "Call", saved: core.Saved, remarks: Remarks, name: str, live: Any
) -> Any:
    """What `get_extra_state` gave is no guide to what `set_extra_state` is to be handed."""
    follower = Follower(call, saved, remarks, exact=True)
    return follower.follow(Outline.of(saved, name), live, (name,))


def _holds_tensors(value: Any) -> bool:
    return has_layout(value) or any(
        isinstance(leaf, torch.Tensor | collections.deque) for _, leaf in leaves(value)
    )
