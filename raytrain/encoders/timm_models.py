"""Any timm model as an encoder."""

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from raytrain.encoders.base import Encoder, Features
from raytrain.errors import InputError, some, suggest
from raytrain.host import quick_imports
from raytrain.recipe.schema import EncoderSpec

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def build_timm(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    with quick_imports():
        import timm  # takes seconds, so it waits until the data is already on its way

    if ":" not in spec.model and not timm.is_model(spec.model):
        raise InputError(f"encoder.model: timm has no '{spec.model}'; {suggest(spec.model, timm.list_models())}")
    network = _create(spec.model, pretrained, features_only=True, **_size_options(spec.model, sizes) | spec.options)
    info = network.feature_info
    features = Features(info.channels(), info.reduction(), info.module_name())
    if spec.last_stride == 1:
        features = _without_last_stride(network, features)
    channels_at_end = getattr(network, "output_fmt", None) == "NHWC"
    return Encoder(network, features, network.pretrained_cfg["mean"], network.pretrained_cfg["std"], channels_at_end)


def _without_last_stride(network: nn.Module, features: Features) -> Features:
    stage = dict(network.named_children()).get(features.names[-1].replace(".", "_"), nn.Identity())
    halving = [layer for layer in stage.modules() if getattr(layer, "stride", 1) in (2, (2, 2))]
    convs = [layer for layer in halving if isinstance(layer, nn.Conv2d)]
    if (
        not convs
        or any(layer.kernel_size[0] % 2 == 0 for layer in convs)
        or any("Pool" in str(type(layer)) for layer in halving)
    ):
        raise InputError("encoder.last_stride: this network's last stage does not halve by padded convolutions alone")
    for conv in convs:
        conv.stride = (1, 1)
    return dataclasses.replace(features, strides=[*features.strides[:-1], features.strides[-1] // 2])


def download_kernels(model: str) -> list[dict[str, Tensor]]:
    """The pretrained state of each of a timm model's convolutions, in order."""
    return [layer.state_dict() for layer in _create(model, True).modules() if isinstance(layer, nn.Conv2d)]


def _create(model: str, pretrained: bool, /, **options: Any) -> Any:
    import timm

    try:
        return timm.create_model(model, pretrained=pretrained, **options)
    except Exception as error:  # timm and the hub client have no common base class
        advice = " If its weights cannot be downloaded, set encoder.pretrained=false." if pretrained else ""
        raise InputError(f"encoder.model: timm cannot build '{model}': {error}{advice}") from error


def _size_options(model: str, sizes: Collection[tuple[int, int]]) -> dict[str, Any]:
    """Transformers are built for one input size, unless they can resample their position embedding."""
    import timm

    if ":" in model or not timm.get_pretrained_cfg_value(model, "fixed_input_size"):
        return {}
    if timm.models.is_model_in_modules(model, ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")):
        return {"dynamic_img_size": True, "dynamic_img_pad": True}
    if len(set(sizes)) > 1:
        raise InputError(f"encoder.model: '{model}' takes one input size, but the tasks have {some(list(sizes))}")
    return {"img_size": next(iter(sizes))}
