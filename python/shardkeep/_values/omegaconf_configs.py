"""Saves an OmegaConf config as plain dicts and lists, with its interpolations unresolved.

`codec` calls this module.
"""

import re
import sys
from typing import Any

from shardkeep._errors import ArgumentError
from shardkeep._introspection import if_imported, leaves

# Matches an interpolation that calls a resolver other than OmegaConf's and Hydra's own, such as
# "${eval:1+1}" but not "${oc.env:HOME}" or "${model.width}".
_CALLS_RESOLVER = re.compile(r"\$\{(?!\s*(oc\.\w+|hydra|now)\s*:)(\$\{[^:]*|[^:}])*:")


def container_of(config: Any) -> Any:
    """A config as plain dicts and lists.

    A node of a larger config is resolved, since its interpolations may point outside the node.
    """
    is_node = config._get_parent() is not None
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=is_node)


def resolver_calls(container: Any) -> set[str]:
    """The strings in `container` that would run the program's own resolvers when they are read."""
    texts = (leaf for _, leaf in leaves(container) if type(leaf) is str)
    return set(filter(_CALLS_RESOLVER.search, texts))


def config_from(container: Any, trusted: set[str] | None) -> Any:
    """Rebuilds a config. A program that has not imported OmegaConf gets `container` itself.

    A resolver call that is not in `trusted` is refused, since it would run code on text from the
    checkpoint. With None for `trusted`, every call is accepted.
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
