"""Whole models: `convert`, `revert`, `report` and `fold`.

Nothing is traced. `walk` and `routing` find in a function's source the values that go from one call
straight to the next, and send those calls through `runtime`, which decides each time whether they
fuse. `classes` gives a module the rewritten methods, and `forecast` reads them for `report`.
"""
