"""The whole models, with fresh weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .architectures import frozen_detector_backbone, make, wan_vae


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    """The shape of one input."""
    batch: int
    arguments: tuple[Any, ...] = ()

    def run(self, model: Callable[..., Any], x: Tensor) -> Tensor:
        output = model(x, *self.arguments)
        # A feature pyramid names its levels.
        return (
            output["0"]
            if "0" in getattr(output, "keys", tuple)()
            else getattr(output, "sample", output)
        )


_torchvision = partial(make, "torchvision.models.get_model")
_timm = partial(make, "timm.create_model")
_diffuser = partial(make, block_out_channels=(32, 64), norm_num_groups=16)
_vae = partial(
    _diffuser,
    "diffusers.AutoencoderKL",
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
)
_unet = partial(
    _diffuser,
    "diffusers.UNet2DModel",
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
    layers_per_block=1,
)


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels, step in ((inputs, stride), (outputs, 1)):
        layers += [
            nn.Conv3d(channels, outputs, 3, step, 1),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_stage(1, 16), _stage(16, 32, 2), _stage(32, 64, 2)])
        self.widen = nn.ModuleList(nn.ConvTranspose3d(2 * c, c, 2, 2) for c in (32, 16))
        self.up = nn.ModuleList(_stage(2 * c, c) for c in (32, 16))
        self.head = nn.Conv3d(16, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            x = stage(x)
            skips.append(x)
        for widen, stage, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([widen(x), skip], 1))
        return self.head(x)


class Decoder(nn.Module):
    """Four layers of a language model from transformers, on embedded tokens."""

    WIDTH = 256

    def __init__(self, name: str, **sizes: int) -> None:
        super().__init__()
        sizes |= {"hidden_size": self.WIDTH, "num_hidden_layers": 4, "num_attention_heads": 4}
        self.model = make(f"transformers.{name}Model", make(f"transformers.{name}Config", **sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(inputs_embeds=x).last_hidden_state


_IMAGE = (3, 224, 224)

NETWORKS = {
    **{
        f"torchvision {name}": Network(partial(_torchvision, name), _IMAGE, 16)
        for name in ("resnet50", "mobilenet_v2", "efficientnet_b0", "densenet121")
    },
    **{
        f"timm {name}": Network(partial(_timm, name), _IMAGE, 16)
        for name in ("resnet50", "mobilenetv2_100", "efficientnet_b0", "densenet121")
    },
    "diffusers vae": Network(_vae, (3, 64, 64), 4),
    "diffusers unet": Network(_unet, (3, 64, 64), 4, (10,)),
    "unet3d": Network(UNet3d, (1, 48, 48, 48), 2),
}

WITH_WRITTEN_NORMS = {
    "frozen detector backbone": Network(frozen_detector_backbone, (3, 320, 320), 1),
    "convnext_tiny": Network(partial(_torchvision, "convnext_tiny"), _IMAGE, 8),
    "wan decoder": Network(lambda: wan_vae(48).decoder, (4, 1, 32, 32), 1),
}

# Their norms are so small that Python's share decides.
SMALL = {
    **{
        f"small {name}": Network(partial(_timm, name), _IMAGE, 1)
        for name in ("mobilenetv3_small_100", "regnety_002", "vit_tiny_patch16_224")
    },
    **{
        f"small {name} on {tokens}": Network(
            partial(Decoder, name, **sizes), (tokens, Decoder.WIDTH), 1
        )
        for name, sizes in (("GPT2", {}), ("Llama", {"intermediate_size": 688}))
        for tokens in (1, 32)
    },
}
