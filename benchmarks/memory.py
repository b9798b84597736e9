"""How much a save and a load add to a rank's peak resident memory, in a fresh process."""

from pathlib import Path

from benchmarks.speed import drop_from_cache, remove
from benchmarks.team import Setup, shardkeep_team
from benchmarks.workloads import Shapes, dense, many, scaled, size_of


def available_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) << 10


def extra_mib(shapes: Shapes, setup: Setup, folder: Path) -> float:
    with shardkeep_team(setup, shapes) as team:
        team.ask("mark")
        team.ask("save", folder, "cached")
        drop_from_cache(folder)
        team.ask("load", folder, "auto")
        peak = max(map(int, team.ask("peak")))
    remove(folder)
    return peak / (1 << 20)


def measure(setup: Setup, folder: Path) -> dict[str, float | None]:
    """None for a state that does not fit in this machine."""
    states = {
        "dense": dense(),
        "dense_x10": scaled(dense(), 10),
        "many": many(),
        "many_x10": scaled(many(), 10),
    }
    return {
        f"{name}_mib": extra_mib(shapes, setup, folder)
        if 1.2 * size_of(shapes) < available_memory()
        else None
        for name, shapes in states.items()
    }


def describe(result: dict[str, float | None]) -> list[str]:
    return [
        f"{name.removesuffix('_mib'):10} "
        + ("too large for this machine" if mib is None else f"{mib:.0f} MiB")
        for name, mib in result.items()
    ]
