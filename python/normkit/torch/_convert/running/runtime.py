"""What rewritten code calls: a norm waits here for whatever may fuse with it.

Each function takes any value in place of a waiting one, and then does just what the original code
did. It leaves a call to PyTorch whenever anything else could tell the difference.
"""

import sys
from typing import Any

import numpy as np

from normkit._native import (
    Waiting,
    add,
    add_in_place,
    before,
    call,
    call_plainly,
    child,
    doubt,
    force,
    method,
    multiply,
    share,
    stateless,
)
from normkit.torch._convert import known
from normkit.torch._convert.classes import handed_on
from normkit.torch._convert.rewriting.rewritten import RUNTIME_CELL
from normkit.torch._convert.running import routes  # noqa: F401, since `call` needs it
from normkit.torch._convert.running.arithmetic import modulate
from normkit.torch._convert.running.functions import is_in_place
from normkit.torch._convert.running.waiting import Norm

__all__ = [
    "Waiting",
    "add",
    "add_in_place",
    "before",
    "child",
    "doubt",
    "handed_on",
    "method",
    "modulate",
    "multiply",
    "share",
    "stateless",
]

# The model's own names may hide Python's.
INDEX, is_instance = np.s_, isinstance


def change(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`value`, after the statement `callee(value, ...)`."""
    if isinstance(value, Norm) and is_in_place(callee, kwargs):
        return call(callee, value, *args, **kwargs)
    value = force(value)
    force(call(callee, value, *args, **kwargs))
    return value


def change_by_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """`value`, after the statement `value.name(...)`."""
    if isinstance(value, Norm) and name.endswith("_") and known.METHODS[name].places.hold():
        return method(value, name, *args, **kwargs)
    value = force(value)
    call_plainly(known.by_method(name), value, *args, **kwargs)
    return value


RUNTIME_CELL.cell_contents = sys.modules[__name__]
