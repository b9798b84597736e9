"""One adapter for each kind of live object: a module, an optimizer, a scheduler and so on.

To add a kind, subclass `_state.adapter.Adapter` in a new file here, and return it from
`Call._adapter` in `_dispatch`. `stateful` is the shortest example. `templates` and `class_checks`
are helpers that several adapters share.
"""
