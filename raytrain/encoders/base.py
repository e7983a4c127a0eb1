"""What the model and its heads know of a backbone."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from raytrain.errors import InputError, suggest


@dataclass(frozen=True)
class Features:
    """An encoder's feature maps, from the finest to the deepest."""

    channels: Sequence[int]
    strides: Sequence[int]
    names: Sequence[str] = ()

    def until(self, tap: str | None) -> "Features":
        if tap is not None and tap not in self.names:
            raise InputError(f"tap: the encoder has no map '{tap}'; {suggest(tap, self.names)}")
        count = self.names.index(tap) + 1 if tap else len(self.channels)
        return Features(self.channels[:count], self.strides[:count], self.names[:count])

    def levels(self, finest: int) -> list[int]:
        """The indices of the deepest map, and of the first at each finer stride down to `finest`."""
        finer = sorted({stride for stride in self.strides if finest <= stride < self.strides[-1]}, reverse=True)
        return [len(self.strides) - 1, *map(self.strides.index, finer)]


class Maps(list[Tensor]):
    """N x C x H x W maps, with the height and width of the images that they came from."""

    def __init__(self, maps: Iterable[Tensor], size: Sequence[int]) -> None:
        super().__init__(maps)
        self.size = (size[0], size[1])

    @classmethod
    def of_pooled(cls, pooled: Tensor) -> "Maps":
        return cls([pooled[:, :, None, None]], (1, 1))

    @property
    def pooled(self) -> Tensor:
        """N x C in float32: each image as one vector, the mean of the deepest map."""
        return self[-1].float().mean((2, 3))

    def first(self, count: int) -> "Maps":
        return self if count >= len(self) else Maps(self[:count], self.size)


@dataclass(frozen=True)
class Encoder:
    network: nn.Module
    features: Features
    mean: Sequence[float]
    std: Sequence[float]
    channels_at_end: bool = False
    stops_early: bool = False
    """Whether the network also takes the number of maps that are wanted, and so saves the work of the others."""
    no_weight_decay: Collection[str] = ()
    """The names of parameters that take none, beside biases and norms' gains."""

    def __call__(self, images: Tensor, count: int | None = None) -> Maps:
        """The first `count` maps of normalised images."""
        maps = self.network(images, count) if self.stops_early else self.network(images)[:count]
        return Maps([level.permute(0, 3, 1, 2) for level in maps] if self.channels_at_end else maps, images.shape[-2:])


class _Through(nn.Module):
    def forward(self, values: Tensor) -> list[Tensor]:
        return [values]


NO_ENCODER = Encoder(_Through(), Features([0], [1]), (0, 0, 0), (1, 1, 1))
