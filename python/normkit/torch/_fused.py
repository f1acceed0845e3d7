"""What the layers with an `activation` share."""

from typing import Any

from torch import nn

from normkit.torch._activation import Activation, resolve


class FusedNorm(nn.Module):
    """Adds `activation` to a layer's constructor. A module there is a child, so PReLU trains."""

    activation: Activation
    normkit_save_memory = False

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            resolve(value)
            if isinstance(getattr(self, name, None), nn.Module):
                delattr(self, name)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        activation = self.activation
        if activation is None or isinstance(activation, nn.Module):
            return super().extra_repr()
        return f"{super().extra_repr()}, activation={getattr(activation, '__name__', activation)!r}"
