"""What Shardkeep knows about an `nn.Module` and its wrappers, such as DDP, torch.compile and FSDP1.

`model.Model` is the entry point. The module and optimizer adapters and `_huggingface` use it to
find each tensor under the name that it has in the unwrapped model.
"""
