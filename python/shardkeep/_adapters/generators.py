"""Adapters for random generators: one `torch.Generator`, and the public RngState.

`_dispatch` makes a GeneratorAdapter for each generator in a state. An RngState brings its own
adapter.
"""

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
    """Saves a `torch.Generator` as the tensor from its `get_state`."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def capture(self) -> Any:
        return self._generator.get_state()

    def restore(self, loaded: Any) -> None:
        self._generator.set_state(loaded)


class DefaultGenerators(Adapter):
    """Saves the process's global generators: torch's, NumPy's and `random`'s.

    Only the state of torch's CPU generator is a tensor. The others are plain values, so that a job
    without CUDA or NumPy can load the checkpoint with no missing or unexpected key.
    """

    def capture(self) -> Any:
        state: dict[str, Any] = {"torch_cpu": torch.get_rng_state(), "random": random.getstate()}
        if torch.cuda.is_initialized():
            state["torch_cuda"] = bytes(torch.cuda.get_rng_state().tolist())
        if "numpy" in sys.modules:
            state["numpy"] = sys.modules["numpy"].random.get_state(legacy=False)
        return state

    def prepare(self, saved: core.Saved) -> Any:
        """Asks for the whole saved value if another trainer saved it, under names of its own."""
        ours = saved.has("torch_cpu") or not saved.has()
        return {"torch_cpu": torch.get_rng_state()} if ours else BLANK

    def restore(self, loaded: Any) -> None:
        states = loaded if isinstance(loaded, Mapping) else {"torch": loaded}

        def find(*names: str) -> Any:
            return next((states[name] for name in names if states.get(name) is not None), None)

        # The first name is Shardkeep's, and the rest are those that other trainers use.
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
    """Sets the current GPU's generator.

    Shardkeep saves its state as bytes. Other trainers save a tensor, or a list with a tensor for
    each GPU.
    """
    # Until CUDA starts, torch only queues the state, and then applies any earlier seed after it.
    torch.cuda.init()
    if isinstance(state, list | tuple):
        if torch.cuda.current_device() < len(state):
            torch.cuda.set_rng_state(state[torch.cuda.current_device()])
    elif isinstance(state, bytes):
        torch.cuda.set_rng_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
    else:
        torch.cuda.set_rng_state(state)


class RngState(PerRank):
    """Stands in a state for this rank's global random generators: `{"rng": RngState()}`.

    These are torch's generators for the CPU and the current GPU, NumPy's, and `random`'s. In a load
    on another number of ranks, each rank that existed gets its generators back, and a new rank
    keeps its own seed.
    """

    def __init__(self) -> None:
        super().__init__(DefaultGenerators(), on_resize="keep")
