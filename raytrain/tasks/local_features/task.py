import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain.data.batch import Batch
from raytrain.data.decoders import Decoder
from raytrain.data.labels import keypoints
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Encoder, Features, Maps
from raytrain.errors import InputError
from raytrain.plan.samplers import Sampler
from raytrain.plan.seeds import Indices, key_of
from raytrain.tasks import drawing, tables
from raytrain.tasks.base import Look, Outputs, Tally, Task, declared
from raytrain.tasks.local_features import jitter, losses, metrics
from raytrain.tasks.local_features.networks import Head, crop
from raytrain.tasks.local_features.quadruples import Quadruples, patch_table
from raytrain.tasks.local_features.reporter import KeypointReporter
from raytrain.tasks.local_features.sequences import sequence_figures
from raytrain.tasks.local_features.spec import LocalFeaturesSpec

_USED = {"desc": ("desc",), "ori": ("ori", "desc"), "kp": ("kp",), "joint": ("kp", "ori", "desc")}
_CLASSIFICATION_WEIGHT_IN_KP = 1e-8
_SCORED_QUADRUPLES = 12_800
_MOST_VISITS_SCORED = 3


class LocalFeatures(Task):
    """A sample is a quadruple of patches, or as many of them as the subtask looks at."""

    Spec = LocalFeaturesSpec
    Reporter = KeypointReporter
    spec: LocalFeaturesSpec
    replayable = True
    columns = ("image", "keypoint", "point")
    remembered = ("pixel_spread",)
    split_by = "group"
    directions = declared(("error", "fpr95"), falling=["error", "fpr95"])

    def __init__(self, spec: LocalFeaturesSpec) -> None:
        super().__init__(spec)
        self.detects, self.describes = "kp" in _USED[spec.subtask], "desc" in _USED[spec.subtask]
        self.gathered = ("descriptors", "point") if spec.loss == "hardest" and spec.subtask in ("desc", "joint") else ()
        self.kept_apart = ("image",) if spec.data.format == "photos" else ()  # elsewhere a file holds many points
        self.metric_names = ("error", "fpr95") if self.describes else ("error",)

    def split(self, samples: pa.Table) -> tuple[pa.Table, pa.Table]:
        return tables.hold_out_groups(samples, self.spec.data)

    def learn(self, dataset: Dataset) -> None:
        self.pixel_spread = [128.0, 128.0]
        if self.spec.input_norm == "dataset":
            table = self.table(dataset, dataset.train, True)
            some = table.take(drawing.spread(len(table), 256))
            pixels = Split(dataset.root, some, self.decoders(dataset), 0, 0).read(np.arange(len(some)))["image"]
            self.pixel_spread = [float(pixels.mean()), max(1.0, float(pixels.std()))]

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        if training and self.spec.subtask != "desc" and samples["cell"][0].as_py() >= 0:
            raise InputError(
                f"{self.spec.data.format} has bare patches, without surroundings, so it trains only the subtask desc. "
                f"For {self.spec.subtask}, use the format photos, colmap or lift_h5"
            )
        table = patch_table(samples, self.spec.rotation, self.spec.data.split_seed)
        if training and self.detects and keypoints.BACKGROUND not in table["point"].to_numpy():
            raise InputError(
                f"the detector needs places without keypoints, and {self.spec.data.format} gave none; use photos"
            )
        return table

    def decoders(self, dataset: Dataset) -> dict[str, Decoder]:
        return {"image": keypoints.PatchDecoder(int(np.ceil(self.spec.size[0] * 2 ** (0.5 * self.spec.rotation))))}

    def order(self, table: pa.Table, key: int) -> Sampler:
        return Quadruples(table, 4 if self.detects else 2 if self.gathered or self.spec.subtask == "ori" else 3, key)

    def epoch_length(self, table: pa.Table) -> int:
        return self.order(table, 0).kind_count

    def members(self, table: pa.Table) -> Indices:
        if "slot" in table.column_names:
            return np.asarray(np.argsort(table["slot"].to_numpy()).reshape(-1, 4))
        has_background = keypoints.BACKGROUND in table["point"].to_numpy()
        fixed = Quadruples(table, 3 + (self.detects and has_background), key_of(self.spec.data.split_seed, "scored"))
        return fixed.rows(np.arange(min(_SCORED_QUADRUPLES, _MOST_VISITS_SCORED * fixed.kind_count)))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (*self.spec.size, 1)

    def gathered_input(self, batch: Batch) -> Batch:
        return jitter.with_truth(self.spec, batch)

    def normalizer(self, encoder: Encoder) -> nn.Module:
        return jitter.AsFloats()

    def augmenter(self, normalizer: Any, device: torch.device) -> Callable[[Batch, float], Batch]:
        return lambda batch, _: jitter.jittered(self.spec, batch)

    def head(self, features: Features) -> nn.Module:
        return Head(self.spec, self.pixel_spread)

    def frozen(self) -> dict[str, bool]:
        return {name: name in _USED[self.spec.subtask] for name in _USED["joint"] if name not in self.spec.trained}

    def outputs(self, head: Any, maps: Maps, batch: Batch) -> Outputs:
        """All the patches go through each network as one batch."""
        (patches,), (count, members), outputs = maps, batch["angle"].shape, {}
        # A benchmark's patches are described at their true places and angles, as SIFT's are.
        if detects := self.detects and members == 4 and not _is_benchmark(batch):
            positions, scores = head.kp(patches)
            outputs = {"positions": positions.view(count, 4, 2), "scores": scores.view(count, 4)}
        if detects and not self.describes:
            return outputs
        kept = 3 if detects else members
        patches = patches.unflatten(0, (count, members))[:, :kept].flatten(0, 1)
        centres = (outputs["positions"] if detects else batch["offset"] + batch.get("error", 0))[:, :kept].flatten(0, 1)
        share = 0.5 / batch["zoom"][:, :kept].reshape(-1, 1) if "zoom" in batch else 0.5
        describe = functools.partial(head.desc, patches, centres, share=share)
        if self.spec.subtask == "desc" or _is_benchmark(batch):
            turns = torch.stack([batch["angle"].cos(), batch["angle"].sin()], -1)[:, :kept].flatten(0, 1)
        elif self.spec.subtask == "joint" and "ori" in self.spec.trained and torch.is_grad_enabled():
            return outputs | _routed(head, patches, centres, describe)
        else:
            turns = head.ori(patches, centres)
        return outputs | {"turns": turns.view(count, kept, 2), "descriptors": describe(turns).view(count, kept, -1)}

    def served(self, head: Any, maps: Maps) -> Outputs:
        """Of one stored patch. A module that no stage so far has trained is passed by."""
        (patches,), outputs = maps, {}
        centres = torch.zeros_like(patches[:, 0, 0, :2])
        if self.detects:
            centres, scores = head.kp(patches)
            outputs = {"position": centres, "score": scores}
        turns = None if self.spec.subtask == "desc" else head.ori(patches, centres)
        return outputs | ({} if turns is None else {"turn": turns}) | {"descriptor": head.desc(patches, centres, turns)}

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        if self.spec.subtask == "ori":
            return {"pair": losses.distance(*outputs["descriptors"].unbind(1)[:2])}
        if self.spec.subtask == "kp":
            classification = _CLASSIFICATION_WEIGHT_IN_KP * losses.classification_loss(outputs["scores"])
            return {
                "overlap": losses.overlap(outputs["positions"] - batch["offset"])[1],
                "classification": classification,
            }
        terms = {} if self.gathered else {"descriptor": losses.descriptor_loss(self.spec, outputs["descriptors"])}
        if self.detects:
            terms["classification"] = losses.classification_loss(outputs["scores"]) + outputs.get("pull_on_ori", 0)
        return terms

    def batch_losses(self, gathered: Batch) -> dict[str, Tensor]:
        return {"descriptor": losses.hardest_loss(self.spec, gathered["descriptors"], gathered["point"][:, 0])}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        if "descriptors" not in outputs:
            return Tally(
                rows={"scores": outputs["scores"], "ious": losses.overlap(outputs["positions"] - batch["offset"])[0]}
            )
        rows = {"distances": _distances(outputs["descriptors"], "slot" in batch)}
        if _is_benchmark(batch):
            rows["sift_distances"] = _distances(_sift_descriptors(batch), "slot" in batch)
        return Tally(rows=rows)

    def metrics(self, tally: Tally) -> dict[str, float]:
        if "scores" in tally.rows:
            return {"error": metrics.detector_error(tally.rows["scores"].numpy(), tally.rows["ious"].numpy())}
        scores: dict[str, float] = {}
        for prefix in (each for each in ("", "sift_") if f"{each}distances" in tally.rows):
            pairs = tally.rows[f"{prefix}distances"].numpy().T
            scores |= {f"{prefix}error": metrics.descriptor_error(*pairs), f"{prefix}fpr95": metrics.fpr95(*pairs)}
        is_sequence = "from_first" in tally.split.table.column_names
        return scores | sequence_figures(self.spec, tally.head, tally.split) if is_sequence else scores

    def errors(self, tally: Tally) -> Tensor:
        rows = tally.rows
        return 1 - rows["ious"] if "ious" in rows else rows["distances"][:, 0] - rows["distances"][:, 1]

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        """The patches as the descriptor sees them or, for the detector, about where it puts their points."""
        batch, outputs = look(tally.shown(8))
        batch, shown = (
            self.gathered_input(batch),
            outputs.get("turns", outputs.get("positions", torch.empty(0))).shape[1],
        )
        patches = jitter.AsFloats()(batch["image"][:, :shown])
        centres = outputs.get("positions", batch["offset"])[:, :shown].flatten(0, 1)
        seen = crop(patches, 64, 0.5, centres, outputs["turns"].flatten(0, 1) if "turns" in outputs else None)
        captions = ("point", "same point", "another point", "no point" if "positions" in outputs else "another point")
        tiles = [
            drawing.tile(each[0, :, :, None].expand(-1, -1, 3), captions[at % shown]) for at, each in enumerate(seen)
        ]
        return drawing.sheet(tiles, 2 * shown)


def _routed(head: Head, patches: Tensor, centres: Tensor, describe: Callable[[Tensor], Tensor]) -> Outputs:
    """In `joint`, the orientation learns from the distance of the matching pair alone, and the others from the rest.

    `pull_on_ori` is zero, and has that distance's gradient at the orientation's weights and nowhere else.
    """
    fixed = {name: each.detach() for name, each in head.ori.named_parameters()}
    turns = torch.func.functional_call(head.ori, fixed, (patches, centres))
    turns = turns if turns.requires_grad else turns.requires_grad_()
    descriptors = describe(turns).unflatten(0, (-1, 3))
    (pull,) = torch.autograd.grad(losses.distance(descriptors[:, 0], descriptors[:, 1]).sum(), turns, retain_graph=True)
    own = (head.ori(patches, centres.detach()) * pull).view(-1, 6).sum(1)
    return {"turns": turns.view(-1, 3, 2), "descriptors": descriptors, "pull_on_ori": own - own.detach()}


def _is_benchmark(batch: Batch) -> bool:
    """Sequences with homographies, or PhotoTour's official pairs."""
    return "from_first" in batch or "slot" in batch


def _distances(descriptors: Tensor, is_two_pairs: bool) -> Tensor:
    first, second, third, *fourth = descriptors.unbind(1)
    return torch.stack(
        [losses.distance(first, second), losses.distance(third, fourth[0] if is_two_pairs else first)], 1
    )


def _sift_descriptors(batch: Batch) -> Tensor:
    """Of the same patches, at their true positions and angles."""
    side, found = batch["image"].shape[-1], []
    places = (batch["offset"].flatten(0, 1).cpu().numpy() + 1) * (side - 1) / 2
    for patch, place, angle in zip(
        batch["image"][:, 0].byte().cpu().numpy(), places, batch["angle"].flatten().tolist(), strict=True
    ):
        found.append(
            keypoints.sift_descriptors(patch, np.array([[*place, (side - 1) / 2 / keypoints.REACH, angle]]))[0]
        )
    return torch.from_numpy(np.stack(found)).view(*batch["angle"].shape, -1)
