"""Dropping tensors that autograd saved, and making them again in the backward pass.

`recipes` says how a tensor is made again, `graph` finds the ones to drop, and `recording` is what
a running model calls.
"""

from torch import nn

from normkit.torch._memory.recording import call

__all__ = ["FLAG", "call", "disable", "enable"]

FLAG = "normkit_save_memory"
"""The key in the `__dict__` of each module that saves memory."""


def enable(model: nn.Module) -> None:
    for module in model.modules():
        vars(module)[FLAG] = True


def disable(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(FLAG, None)
