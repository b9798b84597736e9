"""A plug-in's reads and loads, which unpickle only with the consent that `torch.load` takes."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import shardkeep as sk
from shardkeep._plugins.switches import allows_pickle


@contextlib.contextmanager
def _naming_the_consent() -> Iterator[None]:
    """A plug-in's user cannot pass the option that Shardkeep's own message names."""
    try:
        yield
    except sk.Error as error:
        consent = "set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
        error.args = (str(error).replace("pass allow_pickle=True", consent),)
        raise


def parts_in(path: Any) -> list[str]:
    """The top-level keys of a checkpoint."""
    return list(dict.fromkeys(str(info.path[0]) for info in sk.inspect(path)))


def read_except(path: Any, parts: Container[Any], weights_only: bool | None) -> Any:
    """Reads a checkpoint's other top-level keys."""
    keys = [key for key in parts_in(path) if key not in parts]
    with _naming_the_consent():
        return sk.read(path, keys, allow_pickle=allows_pickle(weights_only)) if keys else {}


def load(
    state: Any, path: Any, weights_only: bool | None = None, strict: bool = True, **options: Any
) -> None:
    """Loads as `sk.load` does. As in torch, `strict=False` forgives keys, and no wrong shape."""
    policy = "error" if strict else "report"
    options = {"on_missing": policy, "on_unexpected": policy} | options
    with _naming_the_consent():
        sk.load(state, path, by_position=True, allow_pickle=allows_pickle(weights_only), **options)
