"""Dropping tensors that autograd saved, and making them again in the backward pass."""

from collections.abc import Callable
from typing import Any

from torch import nn

FLAG = "normkit_save_memory"
"""The key in the `__dict__` of each module that saves memory."""


def enable(model: nn.Module) -> None:
    for module in model.modules():
        vars(module)[FLAG] = True


def disable(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(FLAG, None)


def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`method(*args, **kwargs)`, saving memory."""
    return method(*args, **kwargs)
