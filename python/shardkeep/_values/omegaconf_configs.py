"""OmegaConf's configs, which are saved with their interpolations unresolved."""

import re
import sys
from typing import Any

from shardkeep._errors import ArgumentError
from shardkeep._introspection import if_imported, leaves

# An interpolation that calls a resolver other than OmegaConf's and Hydra's own.
_CALLS_RESOLVER = re.compile(r"\$\{(?!\s*(oc\.\w+|hydra|now)\s*:)(\$\{[^:]*|[^:}])*:")


def container_of(config: Any) -> Any:
    """A node of a larger config is resolved, since its interpolations may lead out of it."""
    is_node = config._get_parent() is not None
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=is_node)


def resolver_calls(container: Any) -> set[str]:
    """The texts in it that would run the program's own code when they are read."""
    texts = (leaf for _, leaf in leaves(container) if type(leaf) is str)
    return set(filter(_CALLS_RESOLVER.search, texts))


def config_from(container: Any, trusted: set[str] | None) -> Any:
    """A program that has not imported OmegaConf gets the dict or the list.

    `trusted` has the resolver calls that the program's own configs make. None trusts any.
    """
    configs = if_imported("omegaconf", "OmegaConf")
    if configs is None or not isinstance(container, dict | list):
        return container
    if trusted is not None and (calls := resolver_calls(container) - trusted):
        raise ArgumentError(
            f"the config has {min(calls)!r}, which would run a resolver of the program on text "
            "from the checkpoint. If you trust the checkpoint, pass allow_pickle=True"
        )
    return configs.create(container, flags={"allow_objects": True})
