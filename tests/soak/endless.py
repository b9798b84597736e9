"""The command `endless` of job.cc, for torchrun."""

import itertools
import sys

import torch
import torch.distributed as dist

import shardkeep as sk

SIZE = 1 << 18


class Announce(sk.Callbacks):
    def on_committed(self, label, report):
        if dist.get_rank() == 0:
            print(f"committed {label.step}\n", end="", flush=True)


def main(root):
    dist.init_process_group("gloo")
    own = torch.arange(SIZE, dtype=torch.float32).chunk(dist.get_world_size())[dist.get_rank()]
    state = {"w": sk.Sharded(own.clone(), (SIZE,), (int(own[0]),))}
    run = sk.Checkpointer(root, keep_last=2, quiet=True, callbacks=Announce())
    first = run.resume(state).step
    assert torch.equal(state["w"].local, own + first)
    print(f"resumed {first}\n", end="", flush=True)
    for step in itertools.count(first + 1):
        state["w"].local.add_(1)
        run.save(state, step)


main(sys.argv[1])
