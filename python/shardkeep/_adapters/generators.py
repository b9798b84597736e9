"""Random generators."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._state.adapter import BLANK, Adapter
from shardkeep._state.markers import PerRank


class GeneratorAdapter(Adapter):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def capture(self) -> Any:
        return self._generator.get_state()

    def restore(self, loaded: Any) -> None:
        self._generator.set_state(loaded)


class DefaultGenerators(Adapter):
    """All but torch's CPU generator are plain values, which a program or machine may do without."""

    def capture(self) -> Any:
        state: dict[str, Any] = {"torch_cpu": torch.get_rng_state(), "random": random.getstate()}
        if torch.cuda.is_initialized():
            state["torch_cuda"] = bytes(torch.cuda.get_rng_state().tolist())
        if "numpy" in sys.modules:
            state["numpy"] = sys.modules["numpy"].random.get_state(legacy=False)
        return state

    def prepare(self, saved: core.Saved) -> Any:
        """Another trainer's state is taken whole, and searched."""
        ours = saved.has("torch_cpu") or not saved.has()
        return {"torch_cpu": torch.get_rng_state()} if ours else BLANK

    def restore(self, loaded: Any) -> None:
        states = loaded if isinstance(loaded, Mapping) else {"torch": loaded}

        def find(*names: str) -> Any:
            return next((states[name] for name in names if states.get(name) is not None), None)

        cpu = find("torch_cpu", "torch", "cpu", "torch_rng_state", "torch_manual_seed")
        if not isinstance(cpu, torch.Tensor):
            raise MismatchError("it has no state of torch's generator")
        torch.set_rng_state(cpu)
        python = find("random", "python", "python_rng_state", "random_rng_state", "random_state")
        if python:
            random.setstate(python)
        numpy = find("numpy", "numpy_rng_state", "np_rng_state", "numpy_random_seed")
        if numpy is not None and "numpy" in sys.modules:
            sys.modules["numpy"].random.set_state(numpy)
        cuda = find("torch_cuda", "cuda", "cuda_rng_state", "torch_cuda_manual_seed")
        if cuda is not None and torch.cuda.is_available():
            _set_cuda_state(cuda)


def _set_cuda_state(state: Any) -> None:
    """Ours is bytes, and another trainer's a tensor, or a list of one for each GPU."""
    if isinstance(state, list | tuple):
        if torch.cuda.current_device() < len(state):
            torch.cuda.set_rng_state(state[torch.cuda.current_device()])
    elif isinstance(state, bytes):
        torch.cuda.set_rng_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
    else:
        torch.cuda.set_rng_state(state)


class RngState(PerRank):
    """This rank's generators: torch's on the CPU and the current GPU, NumPy's and `random`'s.

    On another world size, ranks that existed get theirs, and new ranks keep their own seed.
    """

    def __init__(self) -> None:
        super().__init__(DefaultGenerators(), on_resize="keep")
