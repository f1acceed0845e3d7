"""`convert` and `revert`."""

from typing import Any, TypeVar

from torch import nn

from normkit._call import bad_type, bad_value
from normkit.torch import _memory
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.demands import Demands, demands_of, names_itself
from normkit.torch._convert.metaclass import original_class
from normkit.torch._convert.rewriting.rewritten import rewriting
from normkit.torch._convert.running import norms, runtime  # noqa: F401
from normkit.torch._convert.synchronize import adopt_synchronised, synchronize, unsynchronize
from normkit.torch._private import BatchNormBase
from normkit.torch._scope import UNKNOWN

M = TypeVar("M", bound=nn.Module)

_NEEDS_CLASS = "the model's code needs its exact class"
# A fused activation's gradient, and a tensor made again, would miss the change.
_WRITES_DATA = "the model's code changes a tensor through `.data`"


def convert(
    model: M, *, sync: bool = False, process_group: Any = None, save_memory: bool = False
) -> M:
    """Runs the norms of `model` on normkit, fused with the adds and activations around them.

    The model is changed in place and returned. It computes what it did, and keeps its layers, its
    parameters, its state dict and its hooks. `report` says what became of each norm.

    With `sync`, its BatchNorms become `SyncBatchNorm`s over `process_group`, which defaults to all
    ranks. If one of them cannot, that is an error and nothing changes.

    With `save_memory`, the backward pass makes the norms' outputs again instead of keeping them.
    """
    modules = modules_of(model)
    demands = demands_of(modules)
    is_asked_for = any(one is nn.SyncBatchNorm for one in (*demands.by_kind, *demands.by_mode))
    if sync:
        synchronize(model, process_group, is_asked_for)
    elif process_group is not None:
        raise bad_value("process_group", "none without `sync=True`", "one")
    adopt_synchronised(modules, is_asked_for)
    for module in modules:
        classes.drop_idle_forward(module)
    for module, obstacle in callers(model, demands):
        if obstacle in (_NEEDS_CLASS, _WRITES_DATA):
            # The model may have gained such code since it was converted.
            classes.restore_class(module)
        if classes.is_converted(module):
            continue
        if obstacle is None:
            object.__setattr__(module, "__class__", classes.subclass_of(type(module)))
            # Source is read now, while it is sure to be that of the running code.
            rewriting(type(module).forward, type(module), True)
        else:
            vars(module)[classes.KEPT] = True
    if demands.writes_data:
        _memory.disable(model)
    elif save_memory:
        _memory.enable(model)
    return model


def revert(model: M) -> M:
    """Undoes `convert` and `fold` in place, and returns the model. It keeps what it has learnt."""
    for module in modules_of(model):
        classes.drop_idle_forward(module)
        classes.restore_class(module)
        vars(module).pop(folded.MARK, None)
        if isinstance(module, folded.CLASSES):
            folded.unfold(module)
        unsynchronize(module)
    _memory.disable(model)
    return model


def modules_of(model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise bad_type("model", "a torch.nn.Module", type(model).__name__)
    return list(model.modules())


def callers(model: nn.Module, demands: Demands) -> list[tuple[nn.Module, str | None]]:
    """Each module whose methods may lead to a norm, and why it must keep its class, if it must."""
    modules = modules_of(model)
    compared = set(map(id, demands.by_identity))
    folds = any(isinstance(module, folded.CLASSES) for module in modules)
    leads: dict[int, bool] = {}

    def leads_to_norm(module: nn.Module) -> bool:
        if id(module) not in leads:
            leads[id(module)] = False
            is_end = norms.is_norm(module) or (folds and folded.MARK in vars(module))
            leads[id(module)] = any([is_end, *map(leads_to_norm, module.children())])
        return leads[id(module)]

    def obstacle(module: nn.Module) -> str | None:
        kind = original_class(type(module))
        is_compared = id(kind) in compared or (id(UNKNOWN) in compared and module is not model)
        if demands.writes_data:
            return _WRITES_DATA
        if is_compared or names_itself(kind):
            return _NEEDS_CLASS
        return classes.class_obstacle(kind)

    def is_caller(module: nn.Module) -> bool:
        if type(module) in known.LAYERS:
            return False
        if norms.is_norm(module) and not any(map(leads_to_norm, module.children())):
            # A norm keeps its class. A block that calls a norm's function is no norm.
            has_weights = any(
                next(child.parameters(), None) is not None for child in module.children()
            )
            return has_weights and not isinstance(
                module, (BatchNormBase, *known.NORM_LAYERS, *folded.CLASSES)
            )
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        return leads_to_norm(module) and not (
            is_container and type(module).forward is nn.Module.forward
        )

    return [(module, obstacle(module)) for module in modules if is_caller(module)]
