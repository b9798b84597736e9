"""Live objects as the engine takes them: the interface, and the simple kinds."""

import random
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardkeep._errors import MismatchError
from shardkeep._native import core

if TYPE_CHECKING:
    from shardkeep._call import Call


class _Blank:
    """In a template: takes whatever was saved there, and stays if nothing was."""


BLANK = _Blank()


class Adapter:
    """The counterpart of Stateful in dcp/stateful.h, which has the contract."""

    is_scheduler = False

    def capture(self) -> Any:
        raise NotImplementedError

    def prepare(self, saved: core.Saved) -> Any:
        return self.capture()

    def restore(self, loaded: Any) -> None:
        raise NotImplementedError

    def stepped_parameters(self) -> list[Any]:
        return []


class StatefulAdapter(Adapter):
    """Anything with state_dict and load_state_dict."""

    def __init__(self, call: "Call", stateful: Any) -> None:
        self._call = call
        self._stateful = stateful

    def capture(self) -> Any:
        return self._stateful.state_dict()

    def restore(self, loaded: Any) -> None:
        self._call.stand_ins.commit()
        self._stateful.load_state_dict(loaded)


def _with_counters(loaded: Any, live: Any) -> Any:
    """DCP saves the milestones of a scheduler as a dict with strings for keys."""
    if isinstance(live, Counter) and type(loaded) is dict:
        return Counter({int(step): count for step, count in loaded.items()})
    if type(live) is dict and type(loaded) is dict:
        return {key: _with_counters(value, live.get(key)) for key, value in loaded.items()}
    if type(live) is list and type(loaded) is list and len(live) == len(loaded):
        return [_with_counters(*pair) for pair in zip(loaded, live, strict=True)]
    return loaded


class SchedulerAdapter(Adapter):
    """Takes what was saved and keeps the rest, since a C++ scheduler saves only two values."""

    is_scheduler = True

    def __init__(self, call: "Call", scheduler: Any) -> None:
        self._call = call
        self._scheduler = scheduler

    def capture(self) -> Any:
        return self._scheduler.state_dict()

    def prepare(self, saved: core.Saved) -> Any:
        return BLANK

    def restore(self, loaded: Any) -> None:
        if loaded is BLANK:
            return
        if not isinstance(loaded, Mapping):
            raise MismatchError("what was saved is not the state of a scheduler")
        live = self._scheduler.state_dict()
        self._scheduler.load_state_dict({**live, **_with_counters(loaded, live)})
        if "_last_lr" in loaded:
            self._call.after_load.append(lambda: self._set_rates(loaded["_last_lr"]))

    def _set_rates(self, rates: Sequence[Any]) -> None:
        """Many schedulers work each rate out from the one that the optimizer has."""
        optimizer = self._scheduler.optimizer
        if len(rates) != len(optimizer.param_groups):
            raise MismatchError(
                f"the scheduler was saved with {len(rates)} parameter groups, and its optimizer "
                f"has {len(optimizer.param_groups)}"
            )
        if id(optimizer) in self._call.optimizers_with_settings:
            for key, own in ("lr", rates), ("initial_lr", getattr(self._scheduler, "base_lrs", [])):
                ours = [float(rate) for rate in own]
                theirs = [float(group.get(key, -1)) for group in optimizer.param_groups]
                if ours != theirs and sorted(ours) == sorted(theirs):
                    raise MismatchError(
                        "a scheduler goes by the order of its optimizer's groups, and they were "
                        "saved in another"
                    )
            return
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(float(rate))
            else:
                group["lr"] = float(rate)


class GeneratorAdapter(Adapter):
    def __init__(self, generator: torch.Generator) -> None:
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
        if python := find(
            "random", "python", "python_rng_state", "random_rng_state", "random_state"
        ):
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
