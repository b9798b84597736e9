"""How time and memory grow with ten times the tensors, and with ten times the bytes."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.memory import extra_mib
from benchmarks.speed import checkpoint_trial
from benchmarks.team import Setup, shardkeep_team
from benchmarks.trials import Trials, interleave
from benchmarks.workloads import many, scaled

BASE = "many"


def measure(setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    """Returns the times and memory of each state. No save uses a cached plan."""
    states = {
        BASE: many(),
        "ten times the tensors": {
            f"{i}.{name}": s for i in range(10) for name, s in many().items()
        },
        "ten times the bytes": scaled(many(), 10),
    }
    with ExitStack() as stack:
        trials: Trials = {
            name: partial(
                checkpoint_trial, stack.enter_context(shardkeep_team(setup, of)), folder, "uncached"
            )
            for name, of in states.items()
        }
        phases = interleave(trials, repeats)
    return {
        name: {f"{phase}_s": spreads[name]["median_s"] for phase, spreads in phases.items()}
        | {"memory_mib": extra_mib(shapes, setup, folder)}
        for name, shapes in states.items()
    }


def describe(result: dict[str, Any]) -> list[str]:
    return [
        f"{name:22}"
        + ", ".join(f"{what} {n:.2f} (x{n / result[BASE][what]:.1f})" for what, n in of.items())
        for name, of in result.items()
    ]
