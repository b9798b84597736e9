"""Saving and loading a `torch.optim.Optimizer`. `adapter` is the entry point."""
