"""An encoder of your own."""

from itertools import pairwise

from torch import nn

from raytrain.encoders.backbone import Backbone


class Tiny(Backbone):
    def __init__(self, width=16):
        super().__init__()
        widths = [3, width, 2 * width, 4 * width]
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
            for inputs, outputs in pairwise(widths)
        )

    def forward(self, images):
        return [images := stage(images) for stage in self.stages]
