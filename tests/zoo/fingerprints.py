"""What a state holds, as a flat dict that is equal only for the same types and the same bits."""

import collections
import enum
import functools
import hashlib
import types

import numpy as np
import torch
from torch.distributed.tensor import DTensor

SHOWN = 4
_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, np.generic, torch.dtype)


def whole(tensor):
    """All of a tensor's numbers, as a plain tensor. For a DTensor this is collective."""
    if isinstance(tensor, DTensor):
        return DTensor.from_local(
            whole(tensor.detach().to_local()),
            tensor.device_mesh,
            tensor.placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        ).full_tensor()
    return tensor.dequantize() if hasattr(tensor, "__tensor_flatten__") else tensor.detach()


def _bits(tensor):
    data = tensor.detach().to_dense().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
    return (
        f"{tensor.dtype} {list(tensor.shape)} {tensor.layout} {hashlib.sha1(data).hexdigest():.12}"
    )


def _open(value, sharding):
    """A description of a value, and what lies within it."""
    kind = type(value).__qualname__
    if isinstance(value, torch.Tensor):
        if not sharding:
            return _bits(whole(value)), {}
        if isinstance(value, DTensor):
            return f"{kind} {list(value.shape)} {value.placements}", {"local": value._local_tensor}
        if hasattr(value, "__tensor_flatten__"):
            names, context = value.__tensor_flatten__()
            parts = {name: getattr(value, name) for name in names}
            return f"{kind} {value.dtype} {list(value.shape)}", parts | {"context": context}
        return f"{kind} {_bits(value)}", {}
    if isinstance(value, np.ndarray):
        return f"{kind} {_bits(torch.from_numpy(value.copy()))}", {}
    if isinstance(value, dict):
        # A parameter that serves as a key has no name but its position.
        keys = [f"<{i}>" if torch.is_tensor(key) else repr(key) for i, key in enumerate(value)]
        return kind, dict(zip(keys, value.values(), strict=True))
    if isinstance(value, list | tuple | collections.deque):
        return f"{kind} {getattr(value, 'maxlen', '')}", dict(enumerate(value))
    if isinstance(value, type | types.FunctionType | types.MethodType):
        return f"{kind} {value.__qualname__}", {}
    if isinstance(value, functools.partial):
        return kind, {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, torch.Generator):
        return kind, {"state": value.get_state()}
    if isinstance(value, _ATOMS) or not hasattr(value, "__dict__"):
        return f"{kind} {value!r}", {}
    return kind, vars(value)


def fingerprint(value, key="", sharding=True):
    """Returns a description of everything in `value`, by key.

    With `sharding=False`, each tensor stands for its whole value, and the call is collective.
    """
    description, parts = _open(value, sharding)
    found = {key: description}
    # Sorting makes every rank gather the tensors in the same order.
    for name in sorted(parts, key=str):
        found |= fingerprint(parts[name], f"{key}/{name}", sharding)
    return found


def differences(got, wanted):
    """The first few keys at which two fingerprints differ, as text. Empty if there are none."""
    keys = [key for key in wanted | got if got.get(key) != wanted.get(key)]
    lines = [f"{key}: {got.get(key)}, not {wanted.get(key)}" for key in keys[:SHOWN]]
    return "\n".join(lines + [f"and {len(keys) - SHOWN} more"] * (len(keys) > SHOWN))
