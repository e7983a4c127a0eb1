"""Encoders by name: our own, the user's, and otherwise timm's."""

from collections.abc import Collection

from raytrain import registry
from raytrain.encoders.alexnet import build_alexnet
from raytrain.encoders.backbone import build_backbone
from raytrain.encoders.base import Encoder
from raytrain.encoders.deepsort import build_deepsort
from raytrain.encoders.timm_models import build_timm
from raytrain.encoders.vgg import build_dilated_vgg16, build_vgg16
from raytrain.errors import InputError
from raytrain.recipe.schema import EncoderSpec

_OURS = {
    "caffe_alexnet": build_alexnet,
    "deepsort": build_deepsort,
    "multinet_vgg16": build_vgg16,
    "scnn_vgg16": build_dilated_vgg16,
}


def build_encoder(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    build = build_backbone if registry.is_users(spec.model) else _OURS.get(spec.model, build_timm)
    if build is not build_timm and spec.last_stride != 2:
        raise InputError(f"encoder.last_stride: {spec.model} has no such option")
    return build(spec, sizes, pretrained)
