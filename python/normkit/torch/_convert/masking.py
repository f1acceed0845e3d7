"""Giving a padded batch's mask to the norms of a model that knows nothing of masks."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd import set_multithreading_enabled
from torch.compiler import is_dynamo_compiling

from normkit._call import bad_value
from normkit._native import prepare
from normkit.torch import _layers, _written
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.fold import is_foldable
from normkit.torch._convert.model import modules_of
from normkit.torch._convert.running import norms
from normkit.torch._fused import FusedNorm
from normkit.torch._private import BatchNormBase, InstanceNormBase

Mask = Tensor | Callable[[nn.Module, Tensor], Tensor | None]

_KINDS: dict[type[nn.Module], str] = {
    BatchNormBase: "batch",
    InstanceNormBase: "instance",
    nn.GroupNorm: "group",
}
_CHANGING = threading.Lock()


@contextlib.contextmanager
def masked(model: nn.Module, mask: Mask) -> Iterator[None]:
    """Within this, the batch, group and instance norms of `model` leave out the padding.

    `mask` is as for `normkit.torch.functional`. Where the norms see different sizes, it is a
    function of a norm and its input that returns that norm's mask, or `None`.

    Like `torch.no_grad`, it holds for this thread alone.
    """
    block = _Block(mask, [])
    with _CHANGING:
        for module in modules_of(model):
            classes.drop_idle_forward(module)
        found = [
            (module, _layer_class(name, module))
            for name, module in model.named_modules()
            if _kind_of(module) or _calls_function(module)
        ]
        for module, kind in found:
            vars(module).setdefault("forward", _Forward(module, kind)).join(block)
    try:
        # Autograd would recompute a checkpoint on a GPU in a thread of its own.
        with set_multithreading_enabled(False):
            yield
    finally:
        with _CHANGING:
            for forward in block.joined:
                forward.leave()


class _Block(NamedTuple):
    mask: Mask
    joined: list["_Forward"]


def _class_of(module: nn.Module) -> Any:
    return vars(module).get(folded.FORMER_CLASS, type(module))


def _kind_of(module: nn.Module) -> str | None:
    return next(
        (name for base, name in _KINDS.items() if issubclass(_class_of(module), base)), None
    )


def _calls_function(module: nn.Module) -> bool:
    """Whether its own code computes such a norm. A frozen BatchNorm measures nothing."""
    named = _written.names(type(module)).intersection(f"{kind}_norm" for kind in _KINDS.values())
    return bool(named) and not any(map(_kind_of, module.modules())) and not is_foldable(module)


def _layer_class(name: str, module: nn.Module) -> Any:
    """normkit's layer that computes as `module` does."""
    kind = _class_of(module)
    base = norms.base_of(kind.forward, kind)
    is_ours = issubclass(kind, FusedNorm) and not hasattr(module, "act")
    forward = vars(module).get("forward")
    if isinstance(forward, _Forward):
        if forward.own.block is not None:
            raise bad_value("model", f"a norm with no mask yet at {name!r}", "one in `masked`")
    elif forward or not (is_ours or (base in known.NORM_LAYERS and base is not nn.SyncBatchNorm)):
        raise bad_value(
            "model", f"a norm that can take a mask at {name!r}", "one with its own `forward`"
        )
    return kind if is_ours or base is None else getattr(_layers, base.__name__)


class _Own(threading.local):
    def __init__(self) -> None:
        # Dynamo would guard on a default in the class, and miss the thread's own value.
        self.block: _Block | None = None


class _Forward:
    """A norm's `forward` while any thread has a mask for it."""

    def __init__(self, module: Any, kind: Any) -> None:
        self.module, self.kind, self.family = module, kind, _kind_of(module) or ""
        self.own, self.threads = _Own(), 0
        self.copies: list[_Forward] = []

    def join(self, block: _Block) -> None:
        self.own.block, self.threads = block, self.threads + 1
        block.joined.append(self)

    def leave(self) -> None:
        self.own.block, self.threads = None, self.threads - 1
        for forward in () if self.threads else (self, *self.copies):
            if not forward.threads and vars(forward.module).get("forward") is forward:
                del vars(forward.module)["forward"]

    def __call__(self, input: Tensor, **keywords: Any) -> Any:
        layer = module = self.module
        if (block := self.own.block) is None:
            return type(module).forward(module, input, **keywords)
        mask = block.mask if isinstance(block.mask, Tensor) else block.mask(module, input)
        if self.kind is not type(module):
            layer = object.__new__(self.kind)
            layer.__dict__.update(module.__dict__, activation=None)
            input = input if is_dynamo_compiling() else prepare(input, self.family)
        return type(layer).forward(layer, input, **{"mask": mask, **keywords})

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        twin = _Forward(copy.deepcopy(self.module, memo), self.kind)
        if self.own.block is None:
            self.copies.append(twin)
        else:
            twin.join(self.own.block)
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("a model cannot be pickled within `masked`")
