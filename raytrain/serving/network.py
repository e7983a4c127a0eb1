"""A trained model behind its inputs' normalisation: from uint8 images to served outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raytrain.inputs.base import Input
from raytrain.models.passes import tasks_by_encoder_pass
from raytrain.recipe.input_spec import Fit
from raytrain.serving.trained import Trained
from raytrain.tasks.base import Outputs

Form = tuple[tuple[int, ...], Fit]
"""The shape of a sample, and how an image is fitted to it."""


def form_of(input: Input) -> Form:
    return input.shape, input.spec.fit


def _input_name(kind: str, form: Form, forms: Sequence[Form]) -> str:
    shape, fit = form
    needs_fit = fit != "stretch" and (shape, "stretch") in forms
    return "_".join([kind, "x".join(map(str, shape[:-1])), *[fit] * needs_fit]) if len(forms) > 1 else kind


class EncoderPass(nn.Module):
    """The model with the heads that one pass of the encoder serves."""

    def __init__(self, trained: Trained, tasks: Sequence[str]) -> None:
        super().__init__()
        self.tasks, self.input = tasks, trained.tasks[tasks[0]].input
        self.model = trained.model(tasks).for_inference()
        self.normalize = self.input.normalizer(self.model.backbone)

    def forward(self, images: Tensor) -> dict[str, Outputs]:
        return self.model.serve(self.normalize(images), self.tasks)


def encoder_passes(trained: Trained) -> list[EncoderPass]:
    return [EncoderPass(trained, tasks) for tasks in tasks_by_encoder_pass(trained.tasks, trained.weights)]


class ExportedModel(nn.Module):
    """An input per image size and fit, and named outputs."""

    def __init__(self, trained: Trained, bgr: bool = False) -> None:
        super().__init__()
        kinds = {form_of(task.input): task.input.kind for task in trained.tasks.values()}
        self.forms = {_input_name(kind, form, list(kinds)): form for form, kind in kinds.items()}
        self.inputs = {name: shape for name, (shape, _) in self.forms.items()}
        self.passes, self.bgr, self.tasks = nn.ModuleList(encoder_passes(trained)), bgr, list(trained.tasks)
        self.eval()

    def forward(self, *images: Tensor) -> Outputs:
        by_form, served = self.rgb_by_form(images), dict[str, Outputs]()
        for encoder_pass in self.passes:
            served |= encoder_pass(by_form[form_of(encoder_pass.input)])  # type: ignore[arg-type]
        return self.named(served)

    def rgb_by_form(self, images: Sequence[Tensor]) -> dict[Form, Tensor]:
        batches = zip(self.forms.values(), images, strict=True)
        return {form: batch.flip(-1) if self.bgr else batch for form, batch in batches}

    def named(self, served: dict[str, Outputs]) -> Outputs:
        prefixes = {name: f"{name}_" if len(self.tasks) > 1 else "" for name in self.tasks}
        return {prefixes[name] + key: output for name in self.tasks for key, output in served[name].items()}

    def examples(self, count: int) -> tuple[Tensor, ...]:
        """Seeded pictures, as smooth as photos are."""
        generator = torch.Generator().manual_seed(count)

        def pictures(*shape: int) -> Tensor:
            coarse = 255 * torch.rand(torch.Size(shape[:-3]).numel(), shape[-1], 6, 6, generator=generator)
            fine = nn.functional.interpolate(coarse, shape[-3:-1], mode="bilinear")
            return fine.permute(0, 2, 3, 1).to(torch.uint8).reshape(shape).contiguous()

        return tuple(pictures(count, *shape) for shape in self.inputs.values())
