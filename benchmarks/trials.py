"""Running contenders in turn, and summing up their times."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable

# Seconds, by phase.
Times = dict[str, float]
Trials = dict[str, Callable[[], Times]]
# The median, least and greatest seconds, by contender.
Spreads = dict[str, dict[str, float]]


def interleave(trials: Trials, repeats: int) -> dict[str, Spreads]:
    """Runs the trials in turn, every other round backwards. Returns the spreads by phase."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for repeat in range(repeats):
        print(f"  round {repeat + 1} of {repeats}", file=sys.stderr)
        for name in list(trials)[:: -1 if repeat % 2 else 1]:
            for phase, seconds in trials[name]().items():
                samples[phase][name].append(seconds)
    return {
        phase: {
            name: {"median_s": statistics.median(times), "min_s": min(times), "max_s": max(times)}
            for name, times in contenders.items()
        }
        for phase, contenders in samples.items()
    }


def describe_spreads(spreads: Spreads, digits: int = 3) -> list[str]:
    line = "  {:{width}}{median_s:7.{digits}f} s  ({min_s:.{digits}f} to {max_s:.{digits}f})"
    width = 2 + max(map(len, spreads))
    return [
        line.format(name, width=width, digits=digits, **spread) for name, spread in spreads.items()
    ]
