"""A trained model as a plain torch module, from uint8 images to served outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raytrain.models.multitask import encoder_for
from raytrain.serving.trained import Trained
from raytrain.tasks.base import Outputs

Shape = tuple[int, ...]


class Pass(nn.Module):
    """One pass of the encoder, and the heads that it serves: those of one size, crop and set of statistics."""

    def __init__(self, trained: Trained, names: Sequence[str]) -> None:
        super().__init__()
        self.tasks = {name: trained.tasks[name] for name in names}
        self.encoder = encoder_for(trained.recipe, self.tasks.values(), pretrained=False)
        first = self.tasks[names[0]]
        self.network, self.normalize, self.shape = (
            self.encoder.network,
            first.normalizer(self.encoder),
            first.input_shape,
        )
        features = [self.encoder.features.until(task.spec.tap) for task in self.tasks.values()]
        self.depths = [len(each.channels) for each in features]
        self.heads = nn.ModuleList(task.head(each) for task, each in zip(self.tasks.values(), features, strict=True))
        own = f"statistics.{first.spec.statistics or names[0]}."
        targets = {
            (own if own + key in trained.weights else "encoder.") + key: each
            for key, each in self.network.state_dict().items()
        }
        for name, head in zip(names, self.heads, strict=True):
            targets |= head.state_dict(prefix=f"heads.{name}.")
        trained.fill({name: each for name, each in targets.items() if not name.endswith("num_batches_tracked")})
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Outputs]:
        maps = self.encoder(self.normalize(images), max(self.depths))
        heads = zip(self.tasks.items(), self.heads, self.depths, strict=True)
        served = {name: task.served(head, maps.first(depth)) for (name, task), head, depth in heads}
        return {
            name: {key: each.float() if each.is_floating_point() else each for key, each in outputs.items()}
            for name, outputs in served.items()
        }


def passes_of(trained: Trained) -> list[Pass]:
    def key(name: str) -> object:
        task = trained.tasks[name]
        has_statistics = any(each.startswith("statistics.") and "running" in each for each in trained.weights)
        return (
            task.input_shape,
            task.centre,
            task.uses_encoder,
            len(task.input_shape) > 3 and name,
            (task.spec.statistics or name) if has_statistics else None,
        )

    groups: dict[object, list[str]] = {}
    for name in trained.tasks:
        groups.setdefault(key(name), []).append(name)
    with torch.random.fork_rng([]):
        return [Pass(trained, names) for names in groups.values()]


class Network(nn.Module):
    """What is exported: an input per image size, and named outputs."""

    def __init__(self, trained: Trained, bgr: bool = False) -> None:
        super().__init__()
        self.passes, self.bgr, self.tasks = nn.ModuleList(passes_of(trained)), bgr, list(trained.tasks)
        shapes = list(dict.fromkeys(task.input_shape for task in trained.tasks.values()))
        self.inputs: dict[str, Shape] = {_input_name(shape, len(shapes) > 1): shape for shape in shapes}
        self.eval()

    def forward(self, *images: Tensor) -> Outputs:
        by_shape = dict(zip(self.inputs.values(), images, strict=True))
        served: dict[str, Outputs] = {}
        for each in self.passes:
            own = by_shape[each.shape]  # type: ignore[index]
            served |= each(own.flip(-1) if self.bgr else own)
        return self.named(served)

    def named(self, served: dict[str, Outputs]) -> Outputs:
        prefixes = {name: f"{name}_" if len(self.tasks) > 1 else "" for name in self.tasks}
        return {prefixes[name] + key: each for name in self.tasks for key, each in served[name].items()}

    def examples(self, count: int) -> tuple[Tensor, ...]:
        """Seeded pictures, as smooth as photos are."""
        generator = torch.Generator().manual_seed(count)

        def pictures(*outer: int) -> Tensor:
            coarse = 255 * torch.rand(torch.Size(outer[:-3]).numel(), outer[-1], 6, 6, generator=generator)
            fine = nn.functional.interpolate(coarse, outer[-3:-1], mode="bilinear")
            return fine.permute(0, 2, 3, 1).to(torch.uint8).reshape(outer).contiguous()

        return tuple(pictures(count, *shape) for shape in self.inputs.values())


def _input_name(shape: Shape, with_size: bool) -> str:
    kind = "clips" if len(shape) > 3 else "images" if shape[-1] == 3 else "patches"
    return f"{kind}_{'x'.join(map(str, shape[:-1]))}" if with_size else kind
