"""What has been checked since the last code that is not known ran.

Only such code can patch a function or enter a mode. So a run of known layers, which is most of a
model, pays for those checks once.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from normkit.torch._convert.known import Known
from normkit.torch._convert.running.waiting import Waiting
from normkit.torch._private import is_observed

TRUSTED: set[int] = set()
"""The `id` of each `Known` that is unpatched, and the identifier of each unobserved thread."""

doubt = TRUSTED.clear


def is_unpatched(found: Known) -> bool:
    if id(found) not in TRUSTED:
        if not found.is_unpatched():
            return False
        TRUSTED.add(id(found))
    return True


def is_unobserved() -> bool:
    # Negative, so that it is no object's `id`.
    if -get_ident() not in TRUSTED:
        if is_observed():
            return False
        TRUSTED.add(-get_ident())
    return True


def call_plainly(callee: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call as the model wrote it."""
    x = value.run() if isinstance(value, Waiting) else value
    doubt()
    return callee(x, *args, **kwargs)
