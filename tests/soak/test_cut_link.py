"""Two ranks in network namespaces of their own, whose only link is cut. Needs `unshare` and `ip`.

As a program, this is rank 0, in a namespace with no way out, or the rank 1 that it starts.
"""

import itertools
import os
import re
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from helpers import run
from ranks import ENVIRONMENT

import shardkeep as sk

TIMEOUT_S = 2


@pytest.mark.parametrize("call", ["save", "async_save", "reshard"])
def test_both_ranks_fail_within_the_deadline(tmp_path, call):
    program = [sys.executable, __file__, tmp_path, call, 0]
    path = f"PYTHONPATH={ENVIRONMENT['PYTHONPATH']}"
    printed = run("unshare", "--map-root-user", "--net", "env", path, *program, timeout=120).stdout
    cut = float(re.search(r"cut at (\S+)", printed)[1])
    ends = [float(at) - cut for at in re.findall(r"TimeoutError at (\S+)", printed)]
    assert len(ends) == 2, printed
    print(f"{call} failed {ends[0]:.1f} s and {ends[1]:.1f} s after the cut")
    assert all(0 < end < 5 * TIMEOUT_S for end in ends)
    saved = sk.read(tmp_path / "c")["w"]
    assert (saved == saved[0]).all()


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def connect(folder, call, rank):
    """Links the two ranks' namespaces. Returns rank 1's process on rank 0, and None on rank 1."""
    other = None
    if rank == 0:
        command = ["unshare", "--net", sys.executable, __file__, folder, call, "1"]
        other = subprocess.Popen(command, stdin=subprocess.PIPE)
        while os.readlink(f"/proc/{other.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        ip(f"link add wire type veth peer name wire netns {other.pid}")
        other.stdin.close()
    else:
        sys.stdin.read()
    for words in (
        f"address add 192.0.2.{1 + rank}/30 dev wire",
        "link set wire up",
        "link set lo up",
    ):
        ip(words)
    os.environ.update(GLOO_SOCKET_IFNAME="wire", SHARDKEEP_SOCKET_IFNAME="wire")
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    return other


def cut():
    print(f"cut at {time.monotonic()}\n", end="", flush=True)
    ip("link set wire down")


def main(folder, call, rank):
    other = connect(folder, call, rank)
    size = 4 << 20
    state = {"w": sk.Sharded(torch.zeros(size), (2 * size,), (rank * size,))}
    swapped = {"w": sk.Sharded(torch.zeros(size), (2 * size,), ((1 - rank) * size,))}
    limits = {f"{kind}_timeout": TIMEOUT_S for kind in ("absent", "silent", "stalled")}
    calls = {
        "save": lambda: sk.save(state, f"{folder}/c", overwrite=True, **limits),
        "async_save": lambda: sk.async_save(
            state, f"{folder}/c", overwrite=True, **limits
        ).result(),
        "reshard": lambda: sk.reshard(swapped, state, **limits),
    }
    sk.save(state, f"{folder}/c")
    try:
        for step in itertools.count():
            state["w"].local.fill_(step)
            calls[call]()
            if (step, rank) == (2, 0):
                threading.Timer(0.1, cut).start()
    except sk.TimeoutError as error:
        print(f"TimeoutError at {time.monotonic()} {error}\n", end="", flush=True)
    if other is not None:
        assert other.wait(60) == 0


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
