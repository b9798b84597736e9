"""Saving and loading an `nn.Module`. `adapter` is the entry point."""
