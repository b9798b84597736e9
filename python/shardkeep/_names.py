"""The names that a model's tensors would have without its wrappers."""

from collections.abc import Sequence

from torch import nn

# The attributes under which torch.compile, activation checkpointing and FSDP1 keep a module.
_WRAPPED = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))


def _steps(name: str) -> tuple[str, ...]:
    return tuple(step for step in name.split(".") if step and step not in _WRAPPED)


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
