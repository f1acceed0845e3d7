"""The metaclass by which a converted class passes for its original."""

import copy
import copyreg
import functools
from collections import defaultdict, deque
from typing import Any

from normkit.torch._scope import UNKNOWN

ORIGINAL = "_normkit_original"
_DEEPEST_PATCHES = 8
_SMALL = bool | int | float | str | None


def original_class(kind: type) -> Any:
    return vars(kind).get(ORIGINAL, kind)


@functools.cache
def metaclass_for(base: Any) -> Any:
    # A patcher reads our `__dict__`, so it ends by assigning what it found there, or by deleting.
    replaced: dict[Any, deque[Any]] = defaultdict(lambda: deque(maxlen=_DEEPEST_PATCHES))

    def undo(original: type, name: str) -> None:
        earlier = replaced[id(original), name]
        value = earlier.pop() if earlier else UNKNOWN
        if value is UNKNOWN:
            base.__delattr__(original, name)
        else:
            base.__setattr__(original, name, value)

    class Converted(base):  # type: ignore[misc]
        def __eq__(cls, other: object) -> bool:
            return isinstance(other, type) and original_class(cls) is original_class(other)

        def __hash__(cls) -> int:
            return type.__hash__(original_class(cls))

        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(original_class(cls), instance)

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(original_class(cls), other)

        def __setattr__(cls, name: str, value: Any) -> None:
            original = original_class(cls)
            if original is cls:
                base.__setattr__(cls, name, value)
            elif value is not vars(cls).get(name, UNKNOWN):
                earlier, history = vars(original).get(name, UNKNOWN), replaced[id(original), name]
                # A model may keep its activations on its class. `mock` restores what is deleted.
                is_code = callable(earlier) or hasattr(earlier, "__get__")
                is_kept = is_code or isinstance(earlier, _SMALL) or not history
                history.append(earlier if is_kept else UNKNOWN)
                base.__setattr__(original, name, value)
            elif replaced[id(original), name]:
                undo(original, name)

        def __delattr__(cls, name: str) -> None:
            original = original_class(cls)
            base.__delattr__(cls, name) if original is cls else undo(original, name)

    # `copy.copy` returns a class as it is, so a pickle of the class names the original.
    copyreg.pickle(Converted, _reduce_class)
    return Converted


def _reduce_class(kind: type) -> Any:
    return (
        kind.__qualname__ if original_class(kind) is kind else (copy.copy, (original_class(kind),))
    )
