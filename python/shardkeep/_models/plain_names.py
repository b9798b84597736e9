"""The names that a model's tensors would have without its wrappers."""

from collections.abc import Sequence

from torch import nn

# The attributes under which torch.compile, activation checkpointing and FSDP1 keep a module.
_WRAPPED = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))


def key_prefix(path: str) -> str:
    """What the keys of the module at a path start with. Two wrappers hide their own steps."""
    hidden = _WRAPPED - {"_orig_mod"}
    return "".join(f"{step}." for step in path.split(".") if step and step not in hidden)


def _steps(name: str) -> tuple[str, ...]:
    return tuple(step for step in name.split(".") if step and step not in _WRAPPED)


def without_wrappers(name: str) -> str:
    """For a name from a file, where a leading `module` is taken for DDP's."""
    return ".".join(_steps(name)).removeprefix("module.")


class PlainNames:
    def __init__(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        # Any module may have a child named `module`, so these are known by their types.
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        self._wrapped = {
            (*_steps(name), "module") for name, m in modules if isinstance(m, wrappers)
        }

    def __call__(self, name: str) -> str:
        steps = _steps(name)
        if not self._wrapped:
            return ".".join(steps)
        return ".".join(s for i, s in enumerate(steps) if steps[: i + 1] not in self._wrapped)
