"""Whole models: `convert`, `revert`, `report` and `fold`.

Nothing is traced. `chains` finds in a method's source the values that go from one call straight to
the next, and routes those calls through `pending`, which decides at each call whether they fuse.
"""
