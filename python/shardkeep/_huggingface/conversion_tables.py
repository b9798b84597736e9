"""Runs transformers' conversions between the tensors that it publishes and those of a live model.

transformers 5 has a table of renamings and conversions for each architecture. This module applies
the installed library's own tables to traced tensors, for `load` and `export_recipe`.
"""

import copy
import importlib
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardkeep._errors import UnsupportedError
from shardkeep._huggingface.tracing import TracedTensor
from shardkeep._introspection import if_imported, is_instance
from shardkeep._models.plain_names import PlainNames

Shapes = Mapping[str, Sequence[int]]

_LOADING = "transformers.core_model_loading"


def is_transformer(value: object) -> bool:
    return is_instance(value, "transformers.modeling_utils", "PreTrainedModel")


def has_tables() -> bool:
    """Whether the program has imported a model of transformers 5 or later, and so the tables."""
    return if_imported(_LOADING, "rename_source_key") is not None


def own_class(module: nn.Module) -> Any:
    """The class that `module` had before fully_shard or the like gave it a generated subclass."""
    kind = type(module)
    while kind.__bases__[0].__module__.startswith("torch.distributed.") and kind.__bases__[1:]:
        kind = kind.__bases__[1]
    return kind


@dataclass
class Converted:
    """The live tensors that from_pretrained would make of some saved tensors."""

    # Each live tensor, by name, traced back to the saved ones.
    tensors: dict[str, TracedTensor] = field(default_factory=dict)
    # The saved names that from_pretrained would drop without reporting them.
    ignored: list[str] = field(default_factory=list)
    # The rows of the conversion table that matched a saved name.
    rows: list[Any] = field(default_factory=list)


class ModelOutline:
    """Poses as a model to transformers' conversion code: without wrappers, and without data.

    `shapes` has the shape of each live tensor, by plain name.
    """

    def __init__(self, model: Any, shapes: Shapes) -> None:
        self.config = model.config
        self._model = model
        self._shapes = shapes
        self._loading: Any = importlib.import_module(_LOADING)
        self._mapping: Any = importlib.import_module("transformers.conversion_mapping")

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        """Called by transformers, which finds a table by each submodel's class and config."""
        modules = list(self._model.named_modules())
        plain = PlainNames(modules)
        for name, module in modules:
            if is_transformer(module):
                shell = object.__new__(own_class(module))
                vars(shell).update(vars(module))
                yield plain(name), shell

    def get_parameter(self, name: str) -> TracedTensor:
        """Called by transformers' conversions, which look at a live tensor's shape."""
        return TracedTensor.named(name, self._shapes[name])

    def published(self, rows: list[Any] | None) -> dict[str, TracedTensor]:
        """The tensors that save_pretrained would write, by published name.

        transformers reverses the `rows` of the table that the model was loaded with. With None it
        reverses the architecture's whole table.
        """
        self._weight_conversions = rows
        live = {name: self.get_parameter(name) for name in self._shapes}
        return dict(self._loading.revert_weight_conversion(self, live))

    def converted(self, saved: Mapping[str, TracedTensor]) -> Converted:
        """Converts tensors with published names into live ones, as from_pretrained does."""
        loading, shapes = self._loading, self._shapes
        table = self._mapping.get_model_conversion_mapping(self)
        renamings = [row for row in table if isinstance(row, loading.WeightRenaming)]
        converters = [row for row in table if isinstance(row, loading.WeightConverter)]
        by_pattern = {pattern: row for row in converters for pattern in row.source_patterns}
        prefix = self._model.base_model_prefix

        result = Converted()
        groups: dict[str, Any] = {}
        unused: dict[str, str] = {}
        for name in sorted(saved, key=loading.dot_natural_key):
            live, pattern = loading.rename_source_key(name, renamings, converters, prefix, shapes)
            if live not in shapes and name in shapes:
                live, pattern = name, None
            if live not in shapes:
                unused[name] = live
            elif pattern is not None:
                if live not in groups:
                    groups[live] = copy.deepcopy(by_pattern[pattern])
                groups[live].add_tensor(live, name, pattern, saved[name])
            elif live == name or live not in result.tensors:
                result.tensors[live] = saved[name]
        for live, group in groups.items():
            for name, tensor in self._convert(live, group).items():
                if name in shapes:
                    result.tensors.setdefault(name, tensor)

        # Let the model strike out the unexpected keys that it is known to ignore.
        report = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set(unused.values()))
        self._model._adjust_missing_and_unexpected_keys(report)
        result.ignored = [n for n, live in unused.items() if live not in report.unexpected_keys]
        result.rows = [row for row in table if row.was_used()]
        return result

    def _convert(self, live: str, group: Any) -> dict[str, TracedTensor]:
        """Runs one conversion, such as stacking the experts, on the tensors in `group`."""
        first = min(group.layer_targets[live])
        try:
            made = group.convert(live, model=self, config=self.config)
        except Exception as error:
            raise UnsupportedError(
                f"transformers makes {live!r} from {first!r} by {group.operations}, which cannot "
                f"be done by moving boxes: {error}"
            ) from error
        return {name: got[0] if isinstance(got, list) else got for name, got in made.items()}
