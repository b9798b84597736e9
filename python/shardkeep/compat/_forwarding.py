"""Gives each module of this package the names of its namesake in DCP.

A name that reads or writes a checkpoint is never passed on, whichever of DCP's modules has imported
it: it is replaced by Shardkeep's, or withheld. A module of DCP that needs no code here has no file
here either, and `_Mirrors` makes it when it is imported.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

DCP = "torch.distributed.checkpoint"
_OURS = "shardkeep.compat"

# Newer releases of torch have made this module public.
FSSPEC = "fsspec_filesystem" if find_spec(f"{DCP}.fsspec_filesystem") else "_fsspec_filesystem"

# Each name that Shardkeep replaces, with the module of this package that defines it.
_REPLACED = {
    "FileSystemReader": "filesystem",
    "FsspecReader": "_fsspec_reader",
    "_load_state_dict": "state_dict_loader",
    "_load_state_dict_from_keys": "state_dict_loader",
    "_save_state_dict": "state_dict_saver",
    "async_save": "state_dict_saver",
    "consolidate_safetensors_files": "_consolidate_hf_safetensors",
    "consolidate_safetensors_files_on_every_rank": "_consolidate_hf_safetensors",
    "dcp_to_torch_save": "format_utils",
    "load": "state_dict_loader",
    "load_sharded_optimizer_state_dict": "optimizer",
    "load_state_dict": "state_dict_loader",
    "save": "state_dict_saver",
    "save_state_dict": "state_dict_saver",
    "torch_save_to_dcp": "format_utils",
}
# DCP's modules whose other names open no checkpoint by themselves.
_MIRRORED = (
    "_dedup_save_plans",
    "_dedup_tensors",
    "_extension",
    "_fsspec_filesystem",
    "_hf_utils",
    "_nested_dict",
    "_pg_transport",
    "_sharded_tensor_utils",
    "_state_dict_stager",
    "_traverse",
    "api",
    "default_planner",
    "fsspec_filesystem",
    "hf_storage",
    "logger",
    "logging_handlers",
    "metadata",
    "planner",
    "planner_helpers",
    "protocol",
    "quantized_hf_storage",
    "resharding",
    "staging",
    "state_dict",
    "stateful",
    "storage",
    "utils",
)
_WITHHELD = "is withheld, because it could use DCP's format or run a pickle unnoticed"


def stock(module: str, name: str) -> Any:
    """DCP's own `module.name`, or None if this release of torch lacks it."""
    if find_spec(f"{DCP}.{module}") is None:
        return None
    return getattr(import_module(f"{DCP}.{module}"), name, None)


def _translate(value: Any, name: str) -> Any:
    """What this package offers for `value`, which a module of DCP has. `name` is for errors."""
    is_module = isinstance(value, ModuleType)
    home = str(value.__name__ if is_module else getattr(value, "__module__", ""))
    if not home.startswith(f"{DCP}."):
        return value
    home = home.removeprefix(f"{DCP}.")
    if home not in _REPLACED.values() and home not in _MIRRORED:
        raise AttributeError(f"{name} {_WITHHELD}")
    if is_module:
        return import_module(f"{_OURS}.{home}")
    if ours := _REPLACED.get(getattr(value, "__name__", "")):
        return getattr(import_module(f"{_OURS}.{ours}"), value.__name__)
    return value


def forward(module: str) -> Callable[[str], Any]:
    """The `__getattr__` for the module of this package that is called `module`."""
    namesake = import_module(DCP + module.removeprefix(_OURS))

    def get(name: str) -> Any:
        if name == "__all__":
            public = [known for known in vars(namesake) if not known.startswith("_")]
            return list(getattr(namesake, name, public))
        if name.startswith("__") or not hasattr(namesake, name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _translate(getattr(namesake, name), f"{module}.{name}")

    return get


class _Mirrors(MetaPathFinder, Loader):
    """Imports the mirrored modules that this release of torch has."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        if package != _OURS or find_spec(f"{DCP}.{name}") is None:
            return None
        if name not in _MIRRORED:
            raise ImportError(f"{fullname} {_WITHHELD}", name=fullname)
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        module.__doc__ = f"The names of {DCP}{module.__name__.removeprefix(_OURS)}."
        vars(module)["__getattr__"] = forward(module.__name__)


def install_mirrors() -> None:
    # As the last finder, it is asked only for the modules that have no file.
    sys.meta_path.append(_Mirrors())
