"""Re-identification on Market-1501 as a user would write it in plain PyTorch."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

SIZE = (128, 64)
DECODE = transforms.Compose([transforms.Resize(SIZE), transforms.PILToTensor()])
AUGMENT = transforms.Compose(
    [
        transforms.Resize(SIZE),
        transforms.RandomHorizontalFlip(),
        transforms.RandomCrop(SIZE, padding=(3, 6)),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


class Market(Dataset):
    def __init__(self, root: Path, transform: Callable[[Image.Image], Tensor]) -> None:
        self.paths, self.transform = sorted((root / "bounding_box_train").glob("*.jpg")), transform
        identities = {name: index for index, name in enumerate(sorted({path.name[:4] for path in self.paths}))}
        self.labels = [identities[path.name[:4]] for path in self.paths]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.labels[index]


def identity_batches(labels: list[int], batch: int) -> Iterator[list[int]]:
    images = defaultdict(list)
    for index, label in enumerate(labels):
        images[label].append(index)
    groups = list(images.values())
    while True:
        chosen = random.sample(groups, batch // 4)
        yield [
            i for group in chosen for i in (random.sample(group, 4) if len(group) >= 4 else random.choices(group, k=4))
        ]


def loader(data: Market, batch: int, workers: int = 2) -> Iterator[list[Tensor]]:
    return iter(DataLoader(data, batch_sampler=identity_batches(data.labels, batch), num_workers=workers))


class Network(nn.Module):
    def __init__(self, backbone: nn.Module, width: int, identities: int) -> None:
        super().__init__()
        self.backbone, self.neck = backbone, nn.BatchNorm1d(width)
        self.centres = nn.Parameter(0.01 * torch.randn(identities, width))

    def forward(self, images: Tensor) -> Tensor:
        return functional.normalize(self.neck(self.backbone(images)).float())

    def losses(self, features: Tensor, labels: Tensor) -> Tensor:
        """Cosine softmax plus batch-hard triplet, per sample."""
        logits = 16 * features @ functional.normalize(self.centres).T
        distances, same = torch.cdist(features, features), labels[:, None] == labels
        margin = distances.masked_fill(~same, 0).amax(1) - distances.masked_fill(same, 9).amin(1)
        return functional.cross_entropy(logits, labels, reduction="none") + functional.softplus(margin)
