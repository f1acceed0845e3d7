"""Whole models: `convert`, `revert`, `fold` and `report`.

Nothing is traced. `rewriting` sends a function's calls through `running`, which decides each time
whether they fuse. `classes` gives a module the rewritten methods, and `reporting` reads them.
"""
