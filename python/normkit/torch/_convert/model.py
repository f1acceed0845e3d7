"""`convert` and `revert`."""

from typing import Any, TypeVar

from torch import nn

from normkit._call import bad_type, bad_value
from normkit.torch._convert.layers import REPLACEMENTS, Converted
from normkit.torch._convert.methods import restore_methods, rewrite_methods
from normkit.torch._convert.sync import synchronize, unsynchronize

M = TypeVar("M", bound=nn.Module)


def convert(model: M, *, sync: bool = False, process_group: Any = None) -> M:
    """Makes the norms of `model` normkit's, fused with the adds and activations that follow them.

    The model is changed in place and returned. It computes what it did, and keeps its class, its
    parameters, its state dict and its hooks. `report` says what became of each norm.

    With `sync`, its BatchNorms become `SyncBatchNorm`s over `process_group`, which defaults to all
    ranks. If one of them cannot, that is an error and nothing changes.
    """
    modules = modules_of(model)
    if sync:
        synchronize(model, process_group)
    elif process_group is not None:
        raise bad_value("process_group", "none without `sync=True`", "one")
    for module in modules:
        if obstacle(module) is None:
            module.__class__ = REPLACEMENTS[type(module)]
            vars(module)["activation"] = None
    for module in modules:
        rewrite_methods(module)
    return model


def revert(model: M) -> M:
    """Undoes `convert` in place, and returns the model. What training has changed is kept."""
    for module in modules_of(model):
        restore_methods(module)
        unsynchronize(module)
        # With an activation that was set since, PyTorch's class would compute something else.
        if type(module) in REPLACEMENTS.values() and module.activation is None:
            assert isinstance(module, Converted)
            del vars(module)["activation"]
            module.__class__ = module.original
    return model


def modules_of(model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise bad_type("model", "a torch.nn.Module", type(model).__name__)
    return list(model.modules())


def obstacle(module: nn.Module) -> str | None:
    """Why `module` cannot take one of our classes."""
    if type(module) not in REPLACEMENTS:
        return f"{type(module).__name__} is not one of torch.nn's own classes"
    for name in ("forward", "activation", "original", "kind", "prepare", "fused"):
        if any(name in table for table in (vars(module), module._modules, module._buffers)):
            return f"it has been given its own `{name}`"
    return None
