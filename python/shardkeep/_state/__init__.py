"""What all adapters are built from: their interface, the context of a call, and kinds of tensor.

`_models`, `_huggingface` and `_adapters` import this package, and it imports none of them.
"""
