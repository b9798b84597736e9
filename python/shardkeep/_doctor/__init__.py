"""`shardkeep doctor`, which checks that Shardkeep is right and fast on the user's machines.

The command runs `__main__.py`. This package uses only Shardkeep's public API, as a user would.
"""
