"""Lets Accelerate and Lightning use FSDP on CPUs, which torch can do and they do not offer."""

import contextlib
import functools
from unittest import mock

import torch
from torch.distributed.fsdp import FullyShardedDataParallel


@contextlib.contextmanager
def fsdp_on_cpus():
    """Changes only the choice of device. With a GPU, it changes nothing."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    wrap, start = FullyShardedDataParallel.__init__, AcceleratorState.__init__

    @functools.wraps(wrap)
    def wrap_on_cpu(self, *args, **options):
        wrap(self, *args, **options | {"device_id": torch.device("cpu")})

    def start_with_fsdp(self, *args, **options):
        start(self, *args, **options)
        if options.get("fsdp_plugin"):
            self.fsdp_plugin = options["fsdp_plugin"]
            self.distributed_type = DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    with contextlib.ExitStack() as patches:
        if not torch.cuda.is_available():
            patches.enter_context(
                mock.patch.object(FullyShardedDataParallel, "__init__", wrap_on_cpu)
            )
            patches.enter_context(mock.patch.object(AcceleratorState, "__init__", start_with_fsdp))
        yield
