"""PyTorch's private names. No other module uses one.

Each has a public stand-in, so a name that PyTorch drops costs speed or a feature, never every call.
"""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from normkit._native import is_watched

MISSING: list[str] = []
"""The names that this PyTorch lacks."""


def _find(path: str, stand_in: Any) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (AttributeError, ImportError):
        MISSING.append(path)
        return stand_in


def _always() -> bool:
    return True


# Who is watching. Where that cannot be asked, someone is, and PyTorch's own operators run.
# The native module asks, and finds each of these by its name.

is_transformed = _find("_C._are_functorch_transforms_active", _always)
dispatch_modes = _find("_C._len_torch_dispatch_stack", _always)
is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
has_function_mode = _find("_C._is_torch_function_mode_enabled", _always)
pre_dispatch_modes = _find("_ops._len_torch_dispatch_stack_pre_dispatch", _always)
_function_modes = _find("overrides._get_current_function_mode_stack", lambda: [None])
_DeviceMode = _find("utils._device.DeviceContext", ())
_forward_ad = torch.autograd.forward_ad
dual_level: Callable[[], int] = functools.partial(getattr, _forward_ad, "_current_level", 0)
is_grad_enabled, is_inference_mode_enabled = torch.is_grad_enabled, torch.is_inference_mode_enabled
is_autocast_enabled = torch.is_autocast_enabled


def has_watching_mode() -> bool:
    return any(type(mode) is not _DeviceMode for mode in _function_modes())


def is_observed() -> bool:
    """Whether a tracer, a transform or a mode would see the calls that the model's code makes."""
    return is_dynamo_compiling() or is_watched()


def has_duals() -> bool:
    """Whether forward-mode gradients are on, in a form that Dynamo traces."""
    return getattr(_forward_ad, "_current_level", 0) >= 0


without_dispatch_modes = _find(
    "utils._python_dispatch._disable_current_modes", contextlib.nullcontext
)

# What a module's call looks at. If a table is not there, every module counts as hooked.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(sys.intern(f"_global{name}") for name in HOOKS)
INNER_CALL = "_call_impl"
CALL_OVERRIDES = ("forward", "_compiled_call_impl", INNER_CALL)
TABLES = ("_parameters", "_buffers", "_modules")
Module, MODULE_GLOBALS = nn.Module, vars(torch.nn.modules.module)


def _own_method(name: str) -> Any:
    """`Module`'s method, or `None` if a tool has replaced it already."""
    found = getattr(Module, name, None)
    return found if getattr(found, "__globals__", None) is MODULE_GLOBALS else None


MODULE_CALL, MODULE_INNER_CALL = _own_method("__call__"), _own_method(INNER_CALL)
MODULE_GETATTR, MODULE_GETATTRIBUTE = _own_method("__getattr__"), object.__getattribute__


def has_pre_hook(module: nn.Module, hook: Any) -> bool:
    return hook in getattr(module, "_forward_pre_hooks", {}).values()


def affine_of(module: nn.Module) -> tuple[Any, Any]:
    """The weight and the bias. `Module.__getattr__` takes ten times as long."""
    if Module.__getattr__ is not MODULE_GETATTR:
        # `torch.fx` gives a parameter's node.
        return module.weight, module.bias
    own = module.__dict__
    try:
        table = own["_parameters"]
        return own.get("weight", table["weight"]), own.get("bias", table["bias"])
    except KeyError:
        return module.weight, module.bias


def weight_of(module: nn.Module) -> Any:
    if Module.__getattr__ is not MODULE_GETATTR:
        return module.weight
    own = module.__dict__
    try:
        return own.get("weight", own["_parameters"]["weight"])
    except KeyError:
        return module.weight


def running_of(module: nn.Module) -> tuple[Any, Any]:
    own = module.__dict__
    try:
        table = own["_buffers"]
        mean, variance = table["running_mean"], table["running_var"]
        return own.get("running_mean", mean), own.get("running_var", variance)
    except KeyError:
        return module.running_mean, module.running_var


def buffers_of(module: nn.Module, first: str, second: str, third: str) -> tuple[Any, Any, Any]:
    own = module.__dict__
    try:
        table = own["_buffers"]
        get = own.get
        return get(first, table[first]), get(second, table[second]), get(third, table[third])
    except KeyError:
        return getattr(module, first), getattr(module, second), getattr(module, third)


def tables_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children by name, to be read only."""
    try:
        return module._parameters, module._buffers, module._modules
    except AttributeError:
        own = (module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        return dict(own[0]), dict(own[1]), dict(module.named_children())


def linear_code(kind: type) -> Any:
    """A function of the input, weight and bias that is the layer's `forward`; or the name of such a
    method; or `None`."""
    if kind is nn.Linear:
        return nn.functional.linear
    is_direct = kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and hasattr(kind, "_conv_forward")
    return "_conv_forward" if is_direct else None


def has_own_pre_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_forward_pre_hooks", True))


def activation_of(module: nn.Module) -> Any:
    children = getattr(module, "_modules", None)
    return children["activation"] if children and "activation" in children else module.activation


# The bases that other libraries test for.
if TYPE_CHECKING:
    BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
    InstanceNormBase = torch.nn.modules.instancenorm._InstanceNorm
else:
    BatchNormBase, InstanceNormBase = nn.BatchNorm1d.__base__, nn.InstanceNorm1d.__base__


# Memory. The private allocators skip the dispatcher, which halves their cost.


def _empty_on(device: str) -> Callable[..., Tensor]:
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)


def _exchange_device(index: int) -> int:
    previous = torch.cuda.current_device()
    torch.cuda.set_device(index)
    return previous


empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu", _empty_on("cpu"))
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda", _empty_on("cuda"))
increment_version = _find("_C._increment_version", torch.autograd.graph.increment_version)
exchange_device = _find("cuda._exchange_device", _exchange_device)
restore_device = _find("cuda._maybe_exchange_device", _exchange_device)


def version_of(tensor: Tensor) -> int | None:
    """How often it has been changed in place."""
    return getattr(tensor, "_version", None)


def size_hint(symbol: Any) -> Any:
    """The example value of a symbolic number, or `None` if it has none."""
    return getattr(getattr(symbol, "node", None), "hint", None)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


# Operators.

assert_all = _find("_assert_async", lambda valid, message: None)
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key", lambda name, _: "rms" not in name)


def autocasts(operator: str, device: str) -> bool:
    """Whether autocast has a rule for an operator of `aten`."""
    return bool(_has_kernel(f"aten::{operator}", f"Autocast{device.upper()}"))


def bare_apply(function: type[Function]) -> Any:
    """`function.apply`, less Python's layers around both passes: `torch.func` needs those."""
    node = getattr(function, "_backward_cls", None)
    if node is not None:
        node.apply = function.backward
    return getattr(super(Function, function), "apply", function.apply)


# Where in autograd a call is. Without these a recomputation counts as a new batch, as in PyTorch.

backward_id = _find("_C._current_graph_task_id", lambda: -1)
running_node = _find("_C._current_autograd_node", lambda: None)
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", _always)
# Forward-mode gradients are off within an autograd function's forward, and in inference mode.
has_forward_gradients = _find("_C._is_fwd_grad_enabled", torch.is_grad_enabled)
_queue_callback = _find("autograd.Variable._execution_engine.queue_callback", None)
top_hooks: Callable[[], Any] = functools.partial(
    _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: None), True
)


def after_backward(callback: Callable[[], None]) -> bool:
    """Has the running backward pass call `callback` as it ends, if there is one and it can."""
    if _queue_callback is None or backward_id() == -1:
        return False
    _queue_callback(callback)
    return True


def pack_hooks() -> list[Any]:
    """The pack hooks of the `saved_tensors_hooks` around this call, from the inside out."""
    contexts = []
    while (hooks := top_hooks()) is not None:
        contexts.append(saved_tensors_hooks(*hooks))
        contexts[-1].__exit__()
    for context in reversed(contexts):
        context.__enter__()
    return [context.pack_hook for context in contexts]


def checkpoint_of(pack_hook: Any) -> tuple[Any, bool] | None:
    """The state of the non-reentrant checkpoint that set a hook, and whether it is recomputing."""
    if getattr(pack_hook, "__module__", None) != torch.utils.checkpoint.__name__:
        return None
    function = inspect.unwrap(pack_hook)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return (cells["frame"].cell_contents, False) if "frame" in cells else None


def saved_tensors(node: Any) -> Iterator[Any]:
    """What a node saved, as objects with `data`, `unpack_hook` and `register_hooks`."""
    for name in _saved_names(node.__class__):
        try:
            saved = getattr(node, name)
        except RuntimeError:
            # An earlier backward pass has freed them.
            return
        yield from saved if isinstance(saved, tuple) else (saved,)


def saved_by(node: Any, name: str, raw: bool = False) -> Any:
    """The argument `name` that a node saved, or `None`. A tensor is `raw` as in `saved_tensors`."""
    return getattr(node, f"_raw_saved_{name}" if raw else f"_saved_{name}", None)


@functools.cache
def _saved_names(node: type) -> list[str]:
    return [name for name in dir(node) if name.startswith("_raw_saved_")]
