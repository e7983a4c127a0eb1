"""Encoders by name: our own, and otherwise timm's."""

from collections.abc import Collection

from raytrain.encoders.base import Encoder
from raytrain.encoders.deepsort import build_deepsort
from raytrain.encoders.timm_models import build_timm
from raytrain.recipe.schema import EncoderSpec

_OURS = {"deepsort": build_deepsort}


def build_encoder(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    return _OURS[spec.model](spec, sizes) if spec.model in _OURS else build_timm(spec, sizes, pretrained)
