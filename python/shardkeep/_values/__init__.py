"""Plain values: everything in a state that is neither a tensor nor a live object.

`codec` is the entry point. The other modules handle the program's own classes and OmegaConf.
"""
