"""Architectures from six libraries, built from small configurations with fresh weights."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

Inputs = dict[str | int, Any]
"""The arguments of a call, by position or by name."""


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]


def make(path: str, *args: Any, **options: Any) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(*args, **options)


def _random(**shapes: tuple[int, ...]) -> Inputs:
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def _first(*shape: int) -> Callable[[], Inputs]:
    return lambda: {0: torch.randn(shape)}


def _torchvision(name: str, size: int = 64, **options: Any) -> Architecture:
    build = partial(make, "torchvision.models.get_model", name, **options)
    return Architecture(build, _first(4, 3, size, size))


def _timm(name: str, size: int = 64, **options: Any) -> Architecture:
    return Architecture(
        partial(make, "timm.create_model", name, **options), _first(4, 3, size, size)
    )


def _transformers(
    name: str, inputs: Callable[[], Inputs], config: str = "", **sizes: Any
) -> Architecture:
    def build() -> Any:
        settings = make(f"transformers.{config or name}Config", **sizes)
        return make(f"transformers.{name}Model", settings)

    return Architecture(build, inputs)


def _words() -> Inputs:
    return {"input_ids": torch.randint(3, 90, (2, 12))}


def _text(name: str, **sizes: Any) -> Architecture:
    small = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    return _transformers(name, _words, num_attention_heads=4, **small | sizes)


def _diffusers(name: str, inputs: Callable[[], Inputs], **sizes: Any) -> Architecture:
    return Architecture(partial(make, f"diffusers.{name}", **sizes), inputs)


def _monai(name: str, size: int = 16, **sizes: Any) -> Architecture:
    # MONAI cannot be imported without this, which PyTorch has dropped.
    vars(torch.jit).setdefault("interface", lambda kind: kind)
    build = partial(make, f"monai.networks.nets.{name}", spatial_dims=3, in_channels=1, **sizes)
    return Architecture(build, _first(2, 1, size, size, size))


def _yolo(name: str) -> Architecture:
    build = partial(make, "ultralytics.nn.tasks.DetectionModel", f"{name}.yaml", verbose=False)
    return Architecture(build, _first(4, 3, 64, 64))


def frozen_detector_backbone(name: str = "resnet50") -> Any:
    return make(
        "torchvision.models.detection.backbone_utils.resnet_fpn_backbone",
        backbone_name=name,
        weights=None,
    )


def wan_vae(width: int = 8) -> Any:
    sizes = {"dim_mult": [1, 2, 2], "temperal_downsample": [False, True], "num_res_blocks": 1}
    return make("diffusers.AutoencoderKLWan", base_dim=width, z_dim=4, **sizes)


_IMAGE = _first(4, 3, 64, 64)
_STEPS = {"timestep": torch.tensor([3, 7])}
_BLOCKS = {"block_out_channels": (16, 32), "norm_num_groups": 8, "layers_per_block": 1}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "in_channels": 4}
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_SPEECH = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), **_LAYERS}
_SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_SPEECH |= {"mask_time_prob": 0.0, "layerdrop": 0.0}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}

_LIBRARIES: dict[str, dict[str, Architecture]] = {
    "torchvision": {
        **{
            name: _torchvision(name)
            for name in (
                *(
                    "resnet50",
                    "mobilenet_v2",
                    "mobilenet_v3_small",
                    "efficientnet_b0",
                    "densenet121",
                ),
                *("regnet_y_400mf", "shufflenet_v2_x0_5", "convnext_tiny", "swin_t"),
            )
        },
        "googlenet": _torchvision("googlenet", aux_logits=False, init_weights=False),
        "frozen detector backbone": Architecture(
            partial(frozen_detector_backbone, "resnet18"), _IMAGE
        ),
    },
    "timm": {
        **{
            name: _timm(name)
            for name in (
                *("resnet26d", "resnet50_gn", "resnetv2_50", "regnety_002", "efficientnet_b0"),
                *("convnext_atto", "convnext_atto_rms", "mobilevit_xxs", "poolformer_s12"),
            )
        },
        "levit_128s": _timm("levit_128s", img_size=64),
        "vit": _timm("vit_tiny_patch16_224", img_size=64, depth=2, qk_norm=True),
        "eva02": _timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    },
    "transformers": {
        "bert": _text("Bert"),
        "gpt2": _transformers(
            "GPT2", _words, vocab_size=99, n_embd=32, n_layer=2, n_head=4, use_cache=False
        ),
        "llama": _text("Llama", **_GROUPED),
        "gemma2": _text("Gemma2", **_GROUPED),
        "qwen3": _text("Qwen3", **_GROUPED),
        "olmo2": _text("Olmo2", use_cache=False),
        "cohere": _text("Cohere", use_cache=False),
        "t5": _transformers(
            "T5Encoder", _words, "T5", vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2
        ),
        "resnet": _transformers("ResNet", _IMAGE, embedding_size=8, hidden_sizes=[16, 32, 32, 64]),
        "regnet": _transformers(
            "RegNet", _IMAGE, hidden_sizes=[16, 32], depths=[2, 2], groups_width=8
        ),
        "mobilenet_v2": _transformers("MobileNetV2", _IMAGE, depth_multiplier=0.25),
        "levit": _transformers("Levit", _IMAGE, image_size=64),
        "convnext": _transformers("ConvNext", _IMAGE, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4),
        "vit": _transformers("ViT", _IMAGE, image_size=64, **_LAYERS),
        "wav2vec2": _transformers("Wav2Vec2", _first(2, 400), **_SPEECH),
        "wav2vec2 large": _transformers(
            "Wav2Vec2",
            _first(2, 400),
            feat_extract_norm="layer",
            do_stable_layer_norm=True,
            **_SPEECH,
        ),
    },
    "diffusers": {
        "vae": _diffusers(
            "AutoencoderKL",
            _first(2, 3, 16, 16),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            **_BLOCKS,
        ),
        "unet": _diffusers(
            "UNet2DConditionModel",
            lambda: _random(sample=(2, 4, 8, 8), encoder_hidden_states=(2, 5, 16)) | _STEPS,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
            resnet_time_scale_shift="scale_shift",
            **_BLOCKS,
        ),
        "dit": _diffusers(
            "DiTTransformer2DModel",
            lambda: (
                _random(hidden_states=(2, 4, 8, 8))
                | _STEPS
                | {"class_labels": torch.tensor([1, 2])}
            ),
            sample_size=8,
            **_HEADS,
        ),
        "sd3": _diffusers(
            "SD3Transformer2DModel",
            lambda: (
                _STEPS
                | _random(
                    hidden_states=(2, 4, 8, 8),
                    encoder_hidden_states=(2, 5, 16),
                    pooled_projections=(2, 8),
                )
            ),
            joint_attention_dim=16,
            caption_projection_dim=32,
            pooled_projection_dim=8,
            qk_norm="rms_norm",
            **_HEADS,
        ),
        "flux": _diffusers(
            "FluxTransformer2DModel",
            lambda: (
                _STEPS
                | _random(
                    hidden_states=(2, 9, 4),
                    encoder_hidden_states=(2, 5, 16),
                    pooled_projections=(2, 8),
                )
                | _random(img_ids=(9, 3), txt_ids=(5, 3))
            ),
            num_single_layers=2,
            joint_attention_dim=16,
            pooled_projection_dim=8,
            axes_dims_rope=(4, 4, 8),
            **_HEADS,
        ),
        "wan transformer": _diffusers(
            "WanTransformer3DModel",
            lambda: (
                _random(hidden_states=(2, 4, 2, 4, 4), encoder_hidden_states=(2, 5, 16)) | _STEPS
            ),
            text_dim=16,
            ffn_dim=32,
            **_HEADS,
        ),
        "wan vae": Architecture(wan_vae, _first(1, 3, 1, 16, 16)),
    },
    "monai": {
        "unet": _monai(
            "UNet", 32, out_channels=2, channels=(4, 8, 8, 16, 16), strides=(2,) * 4, norm="batch"
        ),
        "dynunet": _monai(
            "DynUNet",
            out_channels=2,
            kernel_size=[3] * 3,
            strides=[1, 2, 2],
            upsample_kernel_size=[2, 2],
            filters=[4, 8, 16],
            res_block=True,
        ),
        "segresnet": _monai("SegResNet"),
    },
    "ultralytics": {name: _yolo(name) for name in ("yolov8n", "yolo11n")},
}

ARCHITECTURES = {
    f"{library} {name}": architecture
    for library, architectures in _LIBRARIES.items()
    for name, architecture in architectures.items()
}
