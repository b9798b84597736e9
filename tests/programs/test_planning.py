"""The simulation of large jobs runs, and rank 0's messages stay within their bounds."""

import json
import os
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(os.environ["SHARDKEEP_BUILD"]) / "bin" / "shardkeep_bench_plan"


def simulate(folder, layout, ranks, tensors=256):
    command = [PROGRAM, folder / f"{layout}-{ranks}", layout, str(ranks), str(tensors)]
    return json.loads(subprocess.check_output(command))


def test_rank_0_sends_and_keeps_under_50_mb_for_a_mixture_of_experts(tmp_path):
    figures = simulate(tmp_path, "moe", 16384)
    assert figures["tensors"] > 100_000
    assert max(figures[f"{what}_bytes"] for what in ("received", "sent", "held")) < 50e6


@pytest.mark.parametrize(("layout", "sent"), [("fsdp", "sent"), ("exchanges", "auto_sent")])
def test_what_rank_0_sends_grows_no_faster_than_the_ranks(tmp_path, layout, sent):
    small, large = (simulate(tmp_path, layout, ranks)[f"{sent}_bytes"] for ranks in (512, 4096))
    assert 0 < large <= 8 * small
