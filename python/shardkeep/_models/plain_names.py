"""Plain names: the names that a model's tensors would have without its wrappers.

Under DDP and torch.compile, "module._orig_mod.head.weight" has the plain name "head.weight".
Checkpoints use plain names, so that they load under any wrappers. `Model` and the adapters use this
module.
"""

from collections.abc import Sequence

from torch import nn

# The attributes under which wrappers keep the module that they wrap.
DDP_CHILD = "module"
COMPILE_CHILD = "_orig_mod"
FSDP1_CHILD = "_fsdp_wrapped_module"
# FSDP1 and activation checkpointing take their own attribute out of the keys of a state_dict.
_HIDDEN = frozenset((FSDP1_CHILD, "_checkpoint_wrapped_module"))
_WRAPPED = _HIDDEN | {COMPILE_CHILD}
DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def key_prefix(path: str) -> str:
    """What the state_dict keys start with, for the module at a path from `named_modules`."""
    return "".join(f"{step}." for step in path.split(".") if step and step not in _HIDDEN)


def _steps(name: str) -> tuple[str, ...]:
    return tuple([step for step in name.split(".") if step and step not in _WRAPPED])


def without_wrappers(name: str) -> str:
    """The plain form of a name in another tool's file. A leading "module." is taken for DDP's."""
    return ".".join(_steps(name)).removeprefix(f"{DDP_CHILD}.")


class PlainNames:
    """A function from a live model's module paths and state_dict keys to their plain names."""

    def __init__(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        # The paths of the modules inside DDP wrappers. The wrappers are found by type, since any
        # module may have an ordinary child named "module".
        self._inner = {(*_steps(n), DDP_CHILD) for n, m in modules if isinstance(m, DATA_PARALLEL)}

    def __call__(self, name: str) -> str:
        steps = _steps(name)
        if not self._inner:
            return ".".join(steps)
        return ".".join(s for i, s in enumerate(steps) if steps[: i + 1] not in self._inner)
