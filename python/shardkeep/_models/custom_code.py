"""Whether a program has code of its own in an object's state_dict or load_state_dict."""

from typing import Any

from torch import nn

# What these run on a save or a load is known to leave each tensor as it is, under its plain name.
_TORCH_PACKAGES = tuple(
    f"torch.{package}."
    for package in ("nn.modules", "nn.parallel", "distributed", "_dynamo", "jit", "optim")
)


def is_torch_code(function: Any) -> bool:
    function = getattr(function, "hook", function)
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", "")).startswith(_TORCH_PACKAGES)


def overrides(owner: Any, method: str) -> bool:
    """In the object's class, or by a patch on the object itself."""
    return method in vars(owner) or not is_torch_code(getattr(type(owner), method))


def has_hooks(owner: Any, *tables: str) -> bool:
    hooks = (hook for table in tables for hook in getattr(owner, table, {}).values())
    return not all(map(is_torch_code, hooks))


def edits_on_save(module: nn.Module) -> bool:
    is_overridden = overrides(module, "state_dict") or overrides(module, "_save_to_state_dict")
    return is_overridden or has_hooks(module, "_state_dict_hooks")


def edits_on_load(module: Any, version: Any) -> bool:
    """Whether code sees the saved values before they are copied. `version` is the saved one."""
    if module._load_state_dict_pre_hooks and has_hooks(module, "_load_state_dict_pre_hooks"):
        return True
    if type(module)._load_from_state_dict is nn.Module._load_from_state_dict:
        return "_load_from_state_dict" in vars(module)
    # Those of torch's own modules migrate old versions.
    return version != module._version or overrides(module, "_load_from_state_dict")


def checks_keys_on_load(module: nn.Module) -> bool:
    """Whether code may forgive a key that is missing or unexpected."""
    hooks = module._load_state_dict_post_hooks
    return bool(hooks) and has_hooks(module, "_load_state_dict_post_hooks")
