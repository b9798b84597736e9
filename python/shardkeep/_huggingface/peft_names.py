"""The tensor names and the config under which peft publishes a fine-tuning adapter, such as LoRA.

In this module "adapter" has peft's meaning. `load` and `export_recipe` call it.
"""

import copy
import importlib
import tempfile
from pathlib import Path
from typing import Any

from shardkeep._errors import UnsupportedError
from shardkeep._huggingface.conversion_tables import Shapes, is_transformer, own_class
from shardkeep._huggingface.tracing import TracedTensor
from shardkeep._introspection import is_instance

ADAPTER_CONFIG = "adapter_config.json"


def _is_wrapper(value: object) -> bool:
    return is_instance(value, "peft.peft_model", "PeftModel")


def is_peft(value: Any) -> bool:
    """Whether `value` is a PeftModel, or a transformers model to which an adapter was added."""
    has_adapter = is_transformer(value) and getattr(value, "_hf_peft_config_loaded", False)
    return _is_wrapper(value) or has_adapter


def _active(model: Any) -> str:
    """The name of the model's one active adapter."""
    names = model.active_adapters if _is_wrapper(model) else model.active_adapters()
    if len(names) != 1:
        raise UnsupportedError(f"a folder holds one adapter, and the active ones are {names}")
    return str(names[0])


def _prompt_names(adapter: str, shapes: Shapes) -> dict[str, str]:
    """The names for prompt tuning, where peft publishes the prompt encoder's output.

    That output is a tensor of the model only if the encoder is a plain embedding table.
    """
    encoder = f"prompt_encoder.{adapter}."
    table = f"{encoder}embedding.weight"
    for name in shapes:
        if name != table and (name.startswith(encoder) or f".modules_to_save.{adapter}." in name):
            raise UnsupportedError(
                f"only the table of a prompt can be written, and this adapter also has {name!r}. "
                "Use the model's save_pretrained"
            )
    return {"prompt_embeddings": table}


def adapter_names(model: Any, shapes: Shapes, embeddings: bool | str = "auto") -> dict[str, str]:
    """Maps each name that peft would publish to the live tensor's name.

    `embeddings` is passed to peft as `save_embedding_layers`.
    """
    adapter = _active(model)
    if model.peft_config[adapter].is_prompt_learning:
        return _prompt_names(adapter, shapes)
    live = {name: TracedTensor.named(name, shape) for name, shape in shapes.items()}
    try:
        published = importlib.import_module("peft").get_peft_model_state_dict(
            model, state_dict=live, adapter_name=adapter, save_embedding_layers=embeddings
        )
    except Exception as error:
        raise UnsupportedError(
            f"peft computes the tensors of the adapter {adapter!r} ({error}). "
            "Use the model's own methods"
        ) from error
    prefix = "" if _is_wrapper(model) else "base_model.model."
    names = {}
    for name, tensor in published.items():
        source = tensor.cuts[0].source if isinstance(tensor, TracedTensor) else None
        if source is None or not tensor.is_all_of(source, shapes[source]):
            raise UnsupportedError(f"peft computes {name!r}. Use the model's own methods")
        names[prefix + name] = source
    return names


def adapter_config(model: Any) -> str:
    """The text of adapter_config.json, as peft's save_pretrained would write it."""
    config = copy.deepcopy(model.peft_config[_active(model)])
    config.inference_mode = True
    base = model.get_base_model() if _is_wrapper(model) else model
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None
    kind = own_class(base)
    origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)
        return Path(folder, ADAPTER_CONFIG).read_text(encoding="utf-8")
