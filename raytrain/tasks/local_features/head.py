from torch import nn

from raytrain.tasks.local_features.keynet import KeyNet, PolarOrientation
from raytrain.tasks.local_features.networks import Descriptor, Detector, Orientation
from raytrain.tasks.local_features.spec import LocalFeaturesSpec


class Head(nn.Module):
    def __init__(self, spec: LocalFeaturesSpec, of_dataset: list[float]) -> None:
        super().__init__()
        self.kp = KeyNet() if spec.is_keynet else Detector(spec, of_dataset)
        self.ori = PolarOrientation() if spec.is_keynet else Orientation(spec, of_dataset)
        self.desc = Descriptor(spec, of_dataset)
