"""Any timm model as an encoder."""

from collections.abc import Collection
from typing import Any

from raytrain.encoders.base import Encoder, Features
from raytrain.errors import InputError, some, suggest
from raytrain.recipe.schema import EncoderSpec


def build_timm(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    import timm  # takes seconds, so it waits until the data is already on its way

    if ":" not in spec.model and not timm.is_model(spec.model):
        raise InputError(f"encoder.model: timm has no '{spec.model}'; {suggest(spec.model, timm.list_models())}")
    try:
        options = _size_options(spec.model, sizes) | spec.options
        network = timm.create_model(spec.model, pretrained=pretrained, features_only=True, **options)
    except InputError:
        raise
    except Exception as error:  # timm and the hub client have no common base class
        advice = " If its weights cannot be downloaded, set encoder.pretrained=false." if pretrained else ""
        raise InputError(f"encoder.model: timm cannot build '{spec.model}': {error}{advice}") from error
    features = Features(network.feature_info.channels(), network.feature_info.reduction())
    channels_at_end = getattr(network, "output_fmt", None) == "NHWC"
    return Encoder(network, features, network.pretrained_cfg["mean"], network.pretrained_cfg["std"], channels_at_end)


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
