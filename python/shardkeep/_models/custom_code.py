"""Detects whether the program has its own code in an object's state_dict or load_state_dict.

Without such code, the module and optimizer adapters may fill tensors in place. With it, they must
let that code see the values.
"""

from typing import Any

from torch import nn

# The hooks and overrides in these packages of torch are known to leave each tensor's value and
# plain name as they are.
_TORCH_PACKAGES = tuple(
    f"torch.{package}."
    for package in ("nn.modules", "nn.parallel", "distributed", "_dynamo", "jit", "optim")
)


def is_torch_code(function: Any) -> bool:
    """Whether a hook or a method is torch's own. Looks through hook wrappers and partials."""
    function = getattr(function, "hook", function)
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", "")).startswith(_TORCH_PACKAGES)


def overrides(owner: Any, method: str) -> bool:
    """Whether the program has replaced `method`, in the class or on `owner` itself."""
    return method in vars(owner) or not is_torch_code(getattr(type(owner), method))


def has_hooks(owner: Any, *tables: str) -> bool:
    """Whether the program has a hook of its own in any of these hook dicts of `owner`."""
    hooks = (hook for table in tables for hook in getattr(owner, table, {}).values())
    return not all(map(is_torch_code, hooks))


def edits_on_save(module: nn.Module) -> bool:
    """Whether the program's code may change what `module.state_dict()` returns."""
    is_overridden = overrides(module, "state_dict") or overrides(module, "_save_to_state_dict")
    return is_overridden or has_hooks(module, "_state_dict_hooks")


def edits_on_load(module: Any, version: Any) -> bool:
    """Whether code may change the saved values before they are copied into `module`.

    `version` is the module's version in the checkpoint.
    """
    if module._load_state_dict_pre_hooks and has_hooks(module, "_load_state_dict_pre_hooks"):
        return True
    if type(module)._load_from_state_dict is nn.Module._load_from_state_dict:
        return "_load_from_state_dict" in vars(module)
    # torch's own overrides, such as BatchNorm's, change values only to migrate another version.
    return version != module._version or overrides(module, "_load_from_state_dict")


def checks_keys_on_load(module: nn.Module) -> bool:
    """Whether the program has a post hook, which may forgive missing or unexpected keys."""
    hooks = module._load_state_dict_post_hooks
    return bool(hooks) and has_hooks(module, "_load_state_dict_post_hooks")
