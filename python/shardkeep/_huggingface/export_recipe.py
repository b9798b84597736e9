"""Writes the configs of a transformers or peft model, and the recipe for exporting its tensors.

A recipe is a JSON file that tells the engine how to cut the published tensors from the live ones.
storage/foreign/hugging_face/recipe.h describes it. If a model cannot be published, the reason goes
into the recipe, so that it fails an export and never a save. `_assets` calls `asset_files`.
"""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardkeep._errors import UnsupportedError
from shardkeep._huggingface.conversion_tables import ModelOutline, Shapes, has_tables, own_class
from shardkeep._huggingface.peft_names import ADAPTER_CONFIG, adapter_config, adapter_names, is_peft
from shardkeep._huggingface.tracing import TracedTensor
from shardkeep._models.model import Model

_RECIPE = "shardkeep_recipe.json"


class PublishedModel(NamedTuple):
    """A transformers or peft model that was found in a state."""

    model: Any
    # The module that owns the parameters: `model` itself, or the FSDP1 wrapper around it.
    holder: Any


def _shapes_of(model: Model) -> dict[str, torch.Size]:
    """The whole shape of each tensor in the model's state_dict, by plain name."""
    own = {model.plain(key): value for key, value in model.state_dict().items()}
    tensors = {name: value for name, value in own.items() if isinstance(value, torch.Tensor)}
    return {name: value.shape for name, value in (tensors | model.flattened).items()}


def _configs_of(model: Any) -> dict[str, str]:
    """The texts of config.json and, if the model has one, generation_config.json."""
    config = copy.deepcopy(model.config)
    config.architectures = [own_class(model).__name__]
    # Make sure that the config has a dtype. The export replaces it with the dtype that it writes.
    if not any(vars(config).get(key) for key in ("dtype", "torch_dtype")):
        setattr(config, "dtype" if "dtype" in vars(config) else "torch_dtype", "float32")
    files = {"config.json": config.to_json_string()}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _meta_copy_of(model: Any) -> Any:
    """The model that from_pretrained would build from this config, on the meta device.

    It shows all the tensors even if `model` is only one pipeline stage. None if the class needs
    more than its config.
    """
    try:
        with torch.device("meta"):
            return own_class(model)(copy.deepcopy(model.config))
    except Exception:
        return None


def _published(model: Any, outline: ModelOutline, shapes: Shapes) -> dict[str, TracedTensor]:
    """The tensors to publish, such that from_pretrained gets every live tensor back.

    Tries the names that the model was loaded from, then the architecture's default conversions, and
    then the live names.
    """
    reason = ""
    choices: list[Any] = [getattr(model, "_weight_conversions", None), None, []]
    for rows in choices:
        try:
            tensors = outline.published(rows)
            back = outline.converted(tensors).tensors
        except Exception as error:
            reason = str(error)
            continue
        lost = [n for n, s in shapes.items() if n not in back or not back[n].is_all_of(n, s)]
        if not lost:
            return tensors
        reason = f"it would not find {lost[0]!r}"
    raise UnsupportedError(f"the model cannot be written for from_pretrained: {reason}")


def _entry(name: str, tensor: TracedTensor, shapes: Shapes) -> dict[str, Any]:
    """The recipe's entry for one published tensor: a renaming, or a list of cuts."""
    source = tensor.cuts[0].source
    if tensor.is_all_of(source, shapes[source]):
        return {"name": name, "source": source}
    cuts = [cut._asdict() | {"source_shape": shapes[cut.source]} for cut in tensor.cuts]
    return {"name": name, "shape": tensor.shape, "cuts": cuts}


def _model_entries(model: Any, holder: Any) -> list[dict[str, Any]]:
    """The recipe's entries for a transformers model, with tied tensors last.

    An entry is optional unless from_pretrained would give random values without it.
    """
    shapes = _shapes_of(Model(holder))
    needed: set[str] = set()
    ties: Mapping[str, str] = {}
    if (twin := _meta_copy_of(model)) is not None:
        described = _shapes_of(Model(twin))
        shapes = described | shapes
        ties = getattr(twin, "all_tied_weights_keys", {})
        spared = twin._keys_to_ignore_on_load_missing or ()
        needed = {name for name in described if not any(re.search(p, name) for p in spared)}
        # A quantizer replaces modules after the model is built, so the copy does not show which
        # tensors are needed.
        if getattr(model.config, "quantization_config", None):
            needed = set()

    published = _published(model, ModelOutline(twin or model, shapes), shapes)
    entries = [_entry(name, tensor, shapes) for name, tensor in published.items()]
    names = {entry["source"]: entry["name"] for entry in entries if "source" in entry}
    for entry, tensor in zip(entries, published.values(), strict=True):
        if (first := ties.get(entry.get("source", ""))) in names:
            entry["tied_to"] = names[first]
        elif not any(cut.source in needed for cut in tensor.cuts):
            entry["optional"] = True
    return sorted(entries, key=lambda entry: "tied_to" in entry)


def _adapter_entries(module: Any, holder: Any) -> list[dict[str, Any]]:
    """The recipe's entries for a peft adapter. Refuses one that would lose a trained tensor."""
    model = Model(holder)
    shapes = _shapes_of(model)
    names = adapter_names(module, shapes)
    written = set(names.values())
    tensors = {name: tensor for name, _, tensor in model.tensors() if name in shapes}
    held = {id(tensor) for name, tensor in tensors.items() if name in written}
    for name, tensor in tensors.items():
        if tensor.requires_grad and id(tensor) not in held:
            raise UnsupportedError(
                f"{name!r} is trained, but peft's adapter does not hold it. List its module in "
                "`modules_to_save`, or merge the adapter first"
            )
    return [{"name": name, "source": source} for name, source in names.items()]


def asset_files(published: PublishedModel) -> dict[str, str]:
    """The model's config files and its recipe, as texts by file name."""
    model, holder = published
    files = {} if is_peft(model) else _configs_of(model)
    recipe: dict[str, Any] = {"version": 1, "config": files.get("config.json", ""), "tensors": []}
    try:
        if is_peft(model):
            files[ADAPTER_CONFIG] = adapter_config(model)
            recipe |= {"adapter": True, "tensors": _adapter_entries(model, holder)}
        elif has_tables():
            recipe["tensors"] = _model_entries(model, holder)
    except UnsupportedError as error:
        recipe["refusal"] = str(error)
    return files | {_RECIPE: json.dumps(recipe, separators=(",", ":"))}
