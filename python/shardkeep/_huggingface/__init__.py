"""Hugging Face's names for a model's tensors, in loads and in exports.

transformers and peft publish some tensors under other names and shapes than the live model has.
Mixtral's experts, for example, are one tensor in memory and many in the files. This package runs
the library's own conversion code on `tracing.TracedTensor`s to learn which elements go where.
`load` uses that for the module adapter, and `export_recipe` for `_assets`.
"""
