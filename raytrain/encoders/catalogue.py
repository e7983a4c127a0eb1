"""Encoders by name: our own, and otherwise timm's."""

from collections.abc import Collection

from raytrain.encoders.alexnet import build_alexnet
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
    if spec.model in _OURS and spec.last_stride != 2:
        raise InputError(f"encoder.last_stride: {spec.model} has no such option")
    return _OURS.get(spec.model, build_timm)(spec, sizes, pretrained)
