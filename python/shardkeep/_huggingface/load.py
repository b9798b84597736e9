"""Loads tensors that transformers or peft has published into a live model that has other names.

The module adapter calls `translate`, which rewrites the model's template in terms of the saved
names. The engine then reads each saved tensor into the live memory where it belongs.
"""

import functools
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._extension import core
from shardkeep._huggingface.conversion_tables import ModelOutline, has_tables, is_transformer
from shardkeep._huggingface.load_targets import LocalBoxes, target_for
from shardkeep._huggingface.peft_names import adapter_names, is_peft
from shardkeep._huggingface.tracing import Cut, TracedTensor
from shardkeep._introspection import if_imported
from shardkeep._models.model import Model
from shardkeep._state.context import CallContext
from shardkeep._state.markers import Sharded
from shardkeep._state.tensors import empty_shard


@dataclass
class Translation:
    """The changes to make to a model's template."""

    # The entries to add: for each saved name, the memory to fill.
    template: dict[str, Any] = field(default_factory=dict)
    # The live names to remove, which the new entries fill or which are not to be loaded.
    covered: set[str] = field(default_factory=set)


class _Translator:
    """Adds to `out` the translation for one transformers or peft model.

    That model's names in `template` start with `prefix`. The methods take names without the prefix.
    """

    def __init__(
        self,
        call: CallContext,
        prefix: str,
        template: dict[str, Any],
        saved: core.Saved,
        out: Translation,
    ) -> None:
        self._call = call
        self._prefix = prefix
        self._view = saved
        self._out = out
        self._live = {
            name.removeprefix(prefix): value
            for name, value in template.items()
            if name.startswith(prefix) and isinstance(value, torch.Tensor | Sharded)
        }
        tensors = (tensor for tensor in saved.tensors() if tensor.name.startswith(prefix))
        self._saved = {tensor.name.removeprefix(prefix): tensor for tensor in tensors}
        self._shapes = {name: value.shape for name, value in self._live.items()}

    def _put(self, name: str, target: Any) -> None:
        self._out.template[self._prefix + name] = target

    def _cover(self, live: str) -> None:
        self._out.covered.add(self._prefix + live)

    def _skip(self, name: str) -> None:
        """Asks for none of a saved tensor, so that the tensor does not count as unexpected."""
        shape, dtype = self._saved[name].shape, self._saved[name].dtype
        self._put(name, empty_shard(shape, getattr(torch, dtype)) if shape else None)

    def _is_wanted(self, live: str) -> bool:
        """Whether to fill a live tensor. The load may have dropped or overridden it by name."""
        name = self._prefix + live
        return not self._view.leaves_out(name) and (live in self._saved or not self._view.has(name))

    def _rename(self, name: str, live: str) -> None:
        """Loads the saved tensor `name` into the live tensor `live`."""
        if self._is_wanted(live):
            self._put(name, self._live[live])
            self._cover(live)
        else:
            self._skip(name)

    def add_adapter(self, module: Any) -> None:
        """Translates the names of a peft adapter, unless the checkpoint has live names."""
        if self._saved.keys() <= self._live.keys() or self._live.keys() <= self._saved.keys():
            return
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                needed = adapter_names(module, self._shapes, embeddings=False)
                known = adapter_names(module, self._shapes, embeddings=True)
        except UnsupportedError:
            return
        found = {name: live for name, live in known.items() if name in self._saved}
        if all(name == live for name, live in found.items()):
            return
        for name, live in found.items():
            self._rename(name, live)
        # An adapter's folder lacks the base model, whose tensors must not count as missing.
        for live in self._live.keys() - needed.values() - self._saved.keys():
            if self._is_wanted(live):
                self._cover(live)

    def add_model(self, module: Any) -> None:
        """Translates the names and shapes of a transformers model, as from_pretrained would."""
        live, saved = self._live, self._saved
        present = {id(value) for name, value in live.items() if name in saved}
        absent = [name for name, value in live.items() if id(value) not in present]
        for name in set(absent).intersection(module._keys_to_ignore_on_save or ()):
            if saved and self._is_wanted(name):
                self._cover(name)
        foreign = {name: TracedTensor.named(name, tensor.shape) for name, tensor in saved.items()}
        # If the checkpoint has live names, only a tensor of another shape needs converting.
        if has_live_names := not absent or saved.keys() <= live.keys():
            foreign = {n: t for n, t in foreign.items() if self._shapes.get(n) != t.shape}
        if not foreign:
            return

        converted = ModelOutline(module, self._shapes).converted(foreign)
        cuts: dict[str, list[tuple[LocalBoxes, Cut]]] = defaultdict(list)
        for name, tensor in converted.tensors.items():
            source = tensor.cuts[0].source
            if has_live_names and name in saved and name not in foreign:
                continue
            if tensor.is_all_of(source, saved[source].shape):
                if source != name:
                    self._rename(source, name)
            elif not self._is_wanted(name):
                for cut in tensor.cuts:
                    cuts.setdefault(cut.source, [])
            elif self._fits(name, tensor):
                held = LocalBoxes(self._call, self._prefix + name, live[name])
                for cut in tensor.cuts:
                    cuts[cut.source].append((held, cut))
                self._cover(name)
        for name in converted.ignored:
            self._skip(name)
        for name, own in cuts.items():
            if own:
                self._put(name, target_for(saved[name].shape, own))
            else:
                self._skip(name)
        if not has_live_names and not converted.tensors.keys() <= saved.keys():
            # Record the conversions on the model, as from_pretrained does. An export then publishes
            # the model under the names that it came with.
            remember = functools.partial(setattr, module, "_weight_conversions", converted.rows)
            self._call.after_load.append(remember)

    def _fits(self, name: str, tensor: TracedTensor) -> bool:
        """Whether a converted tensor has the live shape. Raises if nothing else would report it."""
        # The engine itself reports the mismatch of a tensor that is saved under its live name.
        fits = bool(tensor.shape == self._shapes[name])
        if fits or self._view.forgives_mismatch or name in self._saved:
            return fits
        raise MismatchError(
            f"{self._prefix + name!r} has the shape {list(self._shapes[name])}, but the saved "
            f"tensors that make it, such as {tensor.cuts[0].source!r}, give {list(tensor.shape)}"
        )


def translate(
    call: CallContext, model: Model, template: dict[str, Any], saved: core.Saved
) -> Translation | None:
    """How to change `template` to load published names. None if no change is needed."""
    if not (has_tables() or if_imported("peft", "PeftModel")):
        return None
    out = Translation()
    prefixes: tuple[str, ...] = ()
    for path, module in model.modules:
        if not (is_transformer(module) or is_peft(module)):
            continue
        prefix = model.prefix_of(path)
        # A submodel, such as the LlamaModel in a LlamaForCausalLM, is translated with its parent.
        if prefix.startswith(prefixes):
            continue
        prefixes += (prefix,)
        if is_peft(module):
            _Translator(call, prefix, template, saved, out).add_adapter(module)
        elif has_tables():
            _Translator(call, prefix, template, saved, out).add_model(module)
    return out if out.template or out.covered else None
