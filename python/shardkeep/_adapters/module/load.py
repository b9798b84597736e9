"""Loads one module, with the result that its own load_state_dict would give.

Tensors are filled in place, unless the program has code that sees the saved values first: a load
hook, or an override. The values under such a submodule are read into new tensors, along with the
saved keys that the submodule lacks, and load_state_dict decides what becomes of them.
`ModelAdapter` makes a `ModuleLoad` for each part of a model.
"""

import inspect
import traceback
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._adapters.module.load_hooks import placing_hooks
from shardkeep._adapters.templates import EXTRA_STATE, TemplateBuilder
from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._huggingface.load import translate
from shardkeep._introspection import is_dtensor, local_of
from shardkeep._models.custom_code import checks_keys_on_load, edits_on_load, overrides
from shardkeep._models.model import Model
from shardkeep._models.plain_names import key_prefix
from shardkeep._state.adapter import BLANK, Remarks
from shardkeep._state.context import CallContext
from shardkeep._state.markers import Sharded
from shardkeep._state.materializer import version_of
from shardkeep._state.tensors import unwrap
from shardkeep._values.codec import dtype_named
from shardkeep._versions import saved_metadata


class ModuleLoad:
    """The load of one module. Making it builds `template`, and `restore` finishes the load.

    All names are plain names, except where a method speaks of state_dict keys.
    """

    def __init__(
        self, call: CallContext, model: Model, saved: core.Saved, remarks: Remarks
    ) -> None:
        self._call = call
        self._model = model
        self._remarks = remarks
        self._saved = {tensor.name: tensor for tensor in saved.tensors()}
        raw = model.state_dict()
        # For each name: its key in the module's state_dict, its value there, and the parameter or
        # buffer itself.
        self._keys = {model.plain(key): key for key in raw}
        self._own = {name: raw[key] for name, key in self._keys.items()} | model.flattened
        self._live = {name: tensor for name, _, tensor in model.tensors()}
        # The path of each submodule, including its wrappers, by plain name.
        self._paths = {model.plain(path): path for path, _ in model.modules}
        self._find_own_code(saved, getattr(raw, "_metadata", {}))
        # The meta and lazy tensors that are loaded through a stand-in of the materializer.
        self._stood_in: dict[str, torch.Tensor] = {}
        # The names that are read into new tensors, each with that tensor's version counter before
        # the load.
        self._fresh: dict[str, int] = {}
        # The names that were not saved and are left out of the template. load_state_dict reports
        # them missing, unless the program's code forgives that.
        self._omitted: set[str] = set()
        # The saved keys that no module has, which are loaded for the program's code to look at.
        self._spare: list[Any] = []
        self._builders: dict[str, TemplateBuilder] = {}

        self.template = {
            name: self._in_place(name, value)
            for name, value in self._own.items()
            if not is_lazy(value) or name in self._saved
        }
        translation = translate(call, model, self.template, saved)
        self._covered = set() if translation is None else translation.covered
        self._translated = {} if translation is None else translation.template
        for name in list(self.template):
            if name in self._covered:
                del self.template[name]
            elif name not in self._translated:
                self._follow(name, saved)
        self.template |= self._translated

    def _find_own_code(self, saved: core.Saved, live: Mapping[str, Any]) -> None:
        """Finds the submodules in which the program's own code takes part in a load.

        `_edited` gets the prefixes under which that code may change values. `_judged` gets those,
        and the prefixes under which it may forgive missing or unexpected keys.
        """
        model = self._model
        theirs = saved_metadata(saved, self._paths)
        self._metadata = OrderedDict(live)
        if theirs is not None:
            self._metadata |= {path: theirs[name] for name, path in self._paths.items()}
        edited = [""] if overrides(model.module, "load_state_dict") else []
        judged = []
        for path, module in model.modules:
            if edits_on_load(module, self._metadata.get(path, {}).get("version")):
                edited.append(model.prefix_of(path))
            elif checks_keys_on_load(module):
                judged.append(model.prefix_of(path))
        self._edited = tuple(edited)
        self._judged = (*edited, *judged)
        # A tied tensor that is edited under one name counts as edited under all its names.
        live_tensors = self._live.items() if edited else ()
        self._edited_ids = {id(t) for name, t in live_tensors if name.startswith(self._edited)}

    def _is_edited(self, name: str) -> bool:
        return name.startswith(self._edited) or id(self._live.get(name)) in self._edited_ids

    def _in_place(self, name: str, value: Any) -> Any:
        """The tensor to fill for `name`: the live `value`, or a stand-in if that has no memory."""
        tensor, saved = self._live.get(name), self._saved.get(name)
        if tensor is None or isinstance(value, Sharded):
            return value
        shape = saved.shape if saved and is_lazy(tensor) else None
        if shape is None and not tensor.is_meta:
            return value
        self._stood_in[name] = tensor
        return self._call.materializer.add(tensor, shape, zeros=bool(saved and saved.may_resize))

    def _follow(self, name: str, saved: core.Saved) -> None:
        """Adjusts the template for extra state, or for a name that the program's code handles."""
        is_extra, is_judged = name.endswith(EXTRA_STATE), name.startswith(self._judged)
        if not (is_extra or is_judged or self._is_edited(name)) or saved.leaves_out(name):
            return
        if not saved.has(name):
            if not self._is_saved_as_tied(name):
                if is_judged or not is_extra:
                    self._omitted.add(name)
                    del self.template[name]
            elif self._is_edited(name):
                self._stood_in.pop(name, None)
                del self.template[name]
        elif is_extra:
            self._builders[name] = TemplateBuilder(self._call, saved, self._remarks, name)
            self.template[name] = self._builders[name].template(self._own[name])
        elif self._is_edited(name) and name in self._saved:
            fresh = self._new_tensor(self.template[name], self._saved[name], saved)
            if fresh is not None:
                self._stood_in.pop(name, None)
                self.template[name], self._fresh[name] = fresh, version_of(fresh)

    def _is_saved_as_tied(self, name: str) -> bool:
        """Whether the tensor called `name` was saved under any of its names."""
        tensor = self._live.get(name)
        return any(other is tensor and twin in self._saved for twin, other in self._live.items())

    def _new_tensor(self, own: Any, tensor: core.SavedTensor, saved: core.Saved) -> Any:
        """A tensor to read a saved value into, as torch.load(map_location="cpu") would give it.

        For a DTensor it is sharded like `own`. None if the live tensor must be filled in place
        after all, as for a resize or a quantized tensor.
        """
        if not issubclass(type(own), torch.Tensor | Sharded) or tensor.may_resize:
            return None
        local = local_of(own)
        if isinstance(local, torch.Tensor) and unwrap(local) is not local:
            return None
        fits, dtype = tensor.fits(own.shape), dtype_named(tensor.dtype)
        if not fits and saved.forgives_mismatch and not is_lazy(own):
            return None
        with torch.inference_mode(False):
            if fits and is_dtensor(own):
                return torch.empty_like(own.detach(), dtype=dtype)
            return torch.empty(own.shape if fits else tensor.shape, dtype=dtype, device="cpu")

    def ask_for_spare(self, saved: core.Saved, wanted: Mapping[str, Any]) -> None:
        """Asks for the saved keys that are not in `wanted`, if the program's code may use them.

        A load hook may, for example, rename the key of an older version of the module.
        """
        if not self._judged:
            return
        keys = dict.fromkeys(steps[0] for steps, _ in saved.leaves() if steps)
        unwanted = (key for key in keys if isinstance(key, str) and key not in wanted)
        self._spare = [key for key in unwanted if key.startswith(self._judged)]
        self._remarks.spare += [(key,) for key in self._spare]
        self._remarks.gathers_spare = True

    def _key_of(self, name: str) -> str:
        """The state_dict key, with the model's wrappers, for a plain name."""
        if name in self._keys:
            return self._keys[name]
        module = name.rpartition(".")[0]
        while module not in self._paths:
            module = module.rpartition(".")[0]
        return key_prefix(self._paths[module]) + name.removeprefix(f"{module}." if module else "")

    def _loaded_value(self, name: str, loaded: Mapping[str, Any]) -> Any:
        """The value to give load_state_dict for `name`, or BLANK if nothing was loaded for it."""
        if name in self._stood_in:
            target = self._stood_in[name]
            return target if self._call.materializer.was_filled(target) else BLANK
        if name in self._covered or name in self._translated:
            return self._own[name]
        value = loaded.get(name, BLANK)
        if name in self._fresh and version_of(value) == self._fresh[name]:
            return BLANK
        return self._builders[name].as_torch_load(value) if name in self._builders else value

    def restore(self, loaded: Mapping[str, Any]) -> None:
        """Calls load_state_dict if it has anything to do, and records the keys that it rejects."""
        self._model.fsdp1.drop_gathered()
        values = {name: self._loaded_value(name, loaded) for name in self._own}
        values |= {key: loaded[key] for key in self._spare if key in loaded}
        values = {n: v for n, v in values.items() if not (v is BLANK or isinstance(v, Sharded))}
        # Skip load_state_dict if every tensor was filled in place and the program has no code in
        # it. It is slow for a model with many tensors.
        if not (self._judged or self._stood_in) and all(
            value is self._live.get(name, BLANK) for name, value in values.items()
        ):
            return
        state_dict: Any = OrderedDict((self._key_of(name), v) for name, v in values.items())
        state_dict._metadata = self._metadata
        missing, unexpected = self._load_state_dict(state_dict)
        handed = self._omitted | self._fresh.keys() & values.keys()
        self._remarks.missing += [n for n in map(self._model.plain, missing) if n in handed]
        # Two kinds of key are truly unexpected: a saved key that the program's code did not take,
        # and a key that state_dict gives but load_state_dict does not accept.
        self._remarks.unexpected += [
            name
            for name in map(self._model.plain, unexpected)
            if name not in self._live
            and name not in self._model.flattened
            and (name in self._own or name.startswith(self._judged))
        ]

    def _load_state_dict(self, state_dict: Any) -> tuple[list[str], list[str]]:
        """Calls the module's load_state_dict. Returns the missing and the unexpected keys."""
        module = self._model.module
        verdicts: list[Any] = []
        tied = (name[: name.rfind(".") + 1] for name in self._fresh)
        placed = tuple({*self._edited, *tied})
        parameters = inspect.signature(module.load_state_dict).parameters.values()
        has_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
        lenient = {"strict": False} if has_strict else {}
        with ExitStack() as stack:
            stack.enter_context(self._model.fsdp1.as_modules(()))
            stack.enter_context(placing_hooks(self._model, placed, self._call.materializer))
            # Catch the keys with a last post hook, since an override may not return them.
            register = torch.nn.Module.register_load_state_dict_post_hook
            stack.enter_context(register(module, lambda _, keys: verdicts.append(keys)))
            try:
                result = module.load_state_dict(state_dict, **lenient)
            except RuntimeError as error:
                # torch's own load_state_dict raises only to list values that do not fit.
                *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
                if raiser.f_code is not torch.nn.Module.load_state_dict.__code__:
                    raise
                raise MismatchError(" ".join(str(error).split())) from error
        if hasattr(result, "missing_keys"):
            verdicts.append(result)
        return (verdicts[-1].missing_keys, verdicts[-1].unexpected_keys) if verdicts else ([], [])
