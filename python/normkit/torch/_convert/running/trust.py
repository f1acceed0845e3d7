"""Whether rewritten code may fuse a call. The answers hold until unknown code has run."""

from collections.abc import Callable
from typing import Any

from normkit._native import Watch, doubt, force
from normkit.torch._checkpoint import same_route
from normkit.torch._private import CALL_OVERRIDES, GLOBAL_HOOKS, HOOKS, is_observed, top_hooks

__all__ = ["agreed", "call_plainly", "doubt", "is_bare", "is_plain", "is_unobserved"]

_WATCH = Watch(is_observed, top_hooks, same_route, HOOKS, *GLOBAL_HOOKS, CALL_OVERRIDES)
is_unobserved, is_plain, is_bare = _WATCH.is_unobserved, _WATCH.is_plain, _WATCH.is_bare
agreed = _WATCH.agreed


def call_plainly(callee: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call as the model wrote it."""
    x = force(value)
    doubt()
    return callee(x, *args, **kwargs)
