"""How long a save blocks each framework's loop, with its stock class and with the plug-in."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.team import Setup
from benchmarks.trials import describe_spreads

CASES = (
    *("transformers", "accelerate", "lightning ddp", "lightning fsdp2"),
    *("fabric ddp", "fabric fsdp2", "torchtitan", "megatron"),
)


def measure(setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    folder.mkdir()
    result = {}
    for case in CASES:
        print(f" {case}", file=sys.stderr)
        torchrun = ("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
        worker = ("benchmarks.framework_worker", case, setup.device, str(repeats), str(folder))
        subprocess.run(
            [sys.executable, "-m", *torchrun, f"--nproc-per-node={setup.ranks}", "-m", *worker],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=sys.stderr,
            check=True,
        )
        result[case] = json.loads((folder / "result.json").read_text())
    return result


def describe(result: dict[str, Any]) -> list[str]:
    lines = []
    for case, spreads in result.items():
        medians = {name: spread["median_s"] for name, spread in spreads.items()}
        ours = medians.pop("shardkeep")
        lines += [f"{case}: {ours / min(medians.values()):.2f} of the best stock stall"]
        lines += describe_spreads(spreads)
    return lines
