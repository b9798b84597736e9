"""Collects assets: the files that go with a model's weights, such as its config and tokenizer.

The extension calls `collect` for the option `assets`. `export` calls `configs_in` for the config of
a model in the state.
"""

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from shardkeep._errors import ArgumentError
from shardkeep._extension import HAS_TORCH
from shardkeep._introspection import leaves, type_name
from shardkeep._state.markers import ModelState
from shardkeep._stores import Location

if HAS_TORCH:
    from torch import nn

    from shardkeep._huggingface.conversion_tables import is_transformer
    from shardkeep._huggingface.export_recipe import PublishedModel, asset_files
    from shardkeep._huggingface.peft_names import is_peft
    from shardkeep._models.frameworks import strip_framework
    from shardkeep._models.plain_names import COMPILE_CHILD, DDP_CHILD, FSDP1_CHILD


def _transformer(value: Any) -> "PublishedModel | None":
    """The transformers or peft model that `value` is or wraps, or None."""
    is_parts = isinstance(value, ModelState) and value._parts
    value = strip_framework(value._parts[0] if is_parts else value)
    if is_transformer(value) or is_peft(value):
        return PublishedModel(value, value)
    children = value._modules if isinstance(value, nn.Module) else {}
    name = next((n for n in (DDP_CHILD, COMPILE_CHILD, FSDP1_CHILD) if n in children), None)
    found = None if name is None else _transformer(children[name])
    return found._replace(holder=value) if found and name == FSDP1_CHILD else found


def configs_in(state: Any, prefix: object) -> dict[str, str]:
    """The config files of the transformers or peft model that an export of `state` writes.

    That is the model at `prefix`, or else the state's only such model. Empty if there is none.
    """
    models = {name: model for name, value in leaves(state) if (model := _transformer(value))}
    if isinstance(prefix, str) and (prefix := prefix.removesuffix(".")):
        for name in prefix, prefix.removesuffix(DDP_CHILD).removesuffix("."):
            if name in models:
                return asset_files(models[name])
        # The prefix selects only a part of a model, which the model's config does not describe.
        if any(not name or prefix.startswith(f"{name}.") for name in models):
            return {}
    return asset_files(*models.values()) if len(models) == 1 else {}


def collect(source: Any, read: Callable[[Any], None], add: Callable[[str, bytes], None]) -> None:
    """Hands the files that the option `assets` names to the extension.

    `read(path)` adds the assets in a file or folder, and `add(name, contents)` adds one file. A
    later file replaces an earlier one of the same name.
    """
    if isinstance(source, str | bytes | os.PathLike | Location):
        read(source)
    elif HAS_TORCH and (model := _transformer(source)) is not None:
        collect(asset_files(model), read, add)
    elif hasattr(source, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            source.save_pretrained(folder)
            for entry in os.scandir(folder):
                if entry.is_file():
                    read(entry.path)
    elif isinstance(source, Mapping):
        for name, contents in source.items():
            if not isinstance(name, str) or not isinstance(contents, str | bytes):
                raise ArgumentError("a mapping must give text or bytes for the names of files")
            add(name, contents.encode() if isinstance(contents, str) else contents)
    elif isinstance(source, list | tuple):
        for item in source:
            collect(item, read, add)
    elif source is not None:
        raise ArgumentError(
            "it must be a path, an object with save_pretrained, a mapping from names to contents, "
            f"or a list of those, not {type_name(source)}"
        )
