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
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError
from raytrain.tasks import drawing
from raytrain.tasks.base import Diagnostics, Look, Outputs, Tally, Task, declared
from raytrain.tasks.local_features import keynet, losses, metrics
from raytrain.tasks.local_features.head import Head
from raytrain.tasks.local_features.networks import crop
from raytrain.tasks.local_features.patches import AsFloats, PatchInput, with_truth
from raytrain.tasks.local_features.quadruples import patch_table
from raytrain.tasks.local_features.reporter import KeypointReporter
from raytrain.tasks.local_features.sequences import sequence_metrics
from raytrain.tasks.local_features.spec import LocalFeaturesSpec
from raytrain.tasks.splitters import GroupSplitter

_CLASSIFICATION_WEIGHT_IN_KP = 1e-8


class PatchDiagnostics(Diagnostics):
    def errors(self, tally: Tally) -> Tensor:
        rows = tally.rows
        if "distances" in rows:
            return rows["distances"][:, 0] - rows["distances"][:, 1]
        return 1 - rows["ious" if "ious" in rows else "repeated"]


class LocalFeatures(Task):
    Spec = LocalFeaturesSpec
    Input = PatchInput
    Diagnostics = PatchDiagnostics
    Reporter = KeypointReporter
    spec: LocalFeaturesSpec
    replayable = True
    columns = ("image", "keypoint", "point")
    remembered = ("pixel_spread",)
    directions = declared(("error", "fpr95"), falling=["error", "fpr95"])

    def __init__(self, spec: LocalFeaturesSpec) -> None:
        super().__init__(spec)
        self.detects, self.describes = "kp" in spec.used, "desc" in spec.used
        self.gathered = ("descriptors", "point") if spec.compares_batch else ()
        # Outside the format photos, a file holds many points.
        self.splitter = GroupSplitter(kept_apart=("image",) if spec.data.format == "photos" else ())
        self.metric_names = ("error", "fpr95") if self.describes else ("error",)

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
        if training and self.spec.uses_background and keypoints.BACKGROUND not in table["point"].to_numpy():
            raise InputError(
                f"the detector needs places without keypoints, and {self.spec.data.format} gave none; use photos"
            )
        return table

    def decoders(self, dataset: Dataset) -> dict[str, Decoder]:
        return {"image": keypoints.PatchDecoder(int(np.ceil(self.spec.size[0] * 2 ** (0.5 * self.spec.rotation))))}

    def head(self, features: Features) -> nn.Module:
        return Head(self.spec, self.pixel_spread)

    def outputs(self, head: Any, maps: Maps, batch: Batch) -> Outputs:
        """All the patches go through each network as one batch."""
        (patches,), (count, per_sample), outputs = maps, batch["angle"].shape, {}
        # A benchmark's patches are described at their true places and angles, as SIFT's are.
        detects = self.detects and (self.spec.is_keynet or per_sample == 4) and not _is_benchmark(batch)
        if detects and self.spec.is_keynet:
            outputs = self._keynet_outputs(head.kp, patches.unflatten(0, (count, per_sample)), batch)
        elif detects:
            positions, scores = head.kp(patches)
            outputs = {"positions": positions.view(count, 4, 2), "scores": scores.view(count, 4)}
        if detects and not self.describes:
            return outputs
        kept = min(3, per_sample) if detects else per_sample
        patches = patches.unflatten(0, (count, per_sample))[:, :kept].flatten(0, 1)
        centres = (outputs["positions"] if detects else batch["offset"] + batch.get("error", 0))[:, :kept].flatten(0, 1)
        share = 0.5 / batch["zoom"][:, :kept].reshape(-1, 1) if "zoom" in batch else 0.5
        describe = functools.partial(head.desc, patches, centres, share=share)
        if self.spec.subtask == "desc" or _is_benchmark(batch):
            turns = torch.stack([batch["angle"].cos(), batch["angle"].sin()], -1)[:, :kept].flatten(0, 1)
        elif (
            self.spec.subtask == "joint"
            and self.spec.uses_background
            and "ori" in self.spec.trained
            and torch.is_grad_enabled()
        ):
            return outputs | _routed(head, patches, centres, describe)
        else:
            turns = head.ori(patches, centres)
        return outputs | {"turns": turns.view(count, kept, 2), "descriptors": describe(turns).view(count, kept, -1)}

    def _keynet_outputs(self, detector: keynet.KeyNet, patches: Tensor, batch: Batch) -> Outputs:
        """The second view is described where the first one's peak lies in it, since its own may be another point."""
        outputs = {}
        if "kp" in self.spec.trained:
            zooms = batch.get("zoom", torch.ones_like(batch["angle"]))
            outputs = detector.in_both_views(patches[:, :2], batch["offset"][:, :2], zooms[:, :2], batch["warp"])
        if self.describes or not detector.training:
            peaks = detector(patches.flatten(0, 1))[0].unflatten(0, patches.shape[:2])
            carried = keynet.warped(peaks[:, :1], batch["warp"][:, None])
            outputs["positions"] = torch.cat([peaks[:, :1], carried, peaks[:, 2:]], 1) + batch.get("error", 0)
        return outputs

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
        if self.spec.subtask == "kp" and self.spec.uses_background:
            classification = _CLASSIFICATION_WEIGHT_IN_KP * losses.classification_loss(outputs["scores"])
            return {
                "overlap": losses.overlap(outputs["positions"] - batch["offset"])[1],
                "classification": classification,
            }
        terms = {}
        if self.describes and not self.gathered:
            terms["descriptor"] = losses.descriptor_loss(self.spec, outputs["descriptors"])
        if "views" in outputs:
            terms["repeatability"] = keynet.repeatability_loss(outputs["views"], outputs["in_both"])
        if self.spec.uses_background:
            terms["classification"] = losses.classification_loss(outputs["scores"]) + outputs.get("ori_surrogate", 0)
        return terms

    def batch_losses(self, gathered: Batch) -> dict[str, Tensor]:
        return {"descriptor": losses.hardest_loss(self.spec, gathered["descriptors"], gathered["point"][:, 0])}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        if "descriptors" not in outputs and self.spec.is_keynet:
            return Tally(rows={"repeated": keynet.repeated_share(outputs["views"], outputs["in_both"])})
        if "descriptors" not in outputs:
            return Tally(
                rows={"scores": outputs["scores"], "ious": losses.overlap(outputs["positions"] - batch["offset"])[0]}
            )
        rows = {"distances": _distances(outputs["descriptors"], "slot" in batch)}
        if _is_benchmark(batch):
            rows["sift_distances"] = _distances(_sift_descriptors(batch), "slot" in batch)
        return Tally(rows=rows)

    def metrics(self, tally: Tally) -> dict[str, float]:
        if "repeated" in tally.rows:
            return {"error": 1 - tally.rows["repeated"].mean().item()}
        if "scores" in tally.rows:
            return {"error": metrics.detector_error(tally.rows["scores"].numpy(), tally.rows["ious"].numpy())}
        scores: dict[str, float] = {}
        for prefix in ("", "sift_") if "sift_distances" in tally.rows else ("",):
            pairs = tally.rows[f"{prefix}distances"].numpy().T
            scores |= {f"{prefix}error": metrics.descriptor_error(*pairs), f"{prefix}fpr95": metrics.fpr95(*pairs)}
        is_sequence = "from_first" in tally.split.table.column_names
        return scores | sequence_metrics(self.spec, tally.head, tally.split) if is_sequence else scores

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        """The patches as the descriptor sees them or, for the detector, about where it puts their points."""
        batch, outputs = look(tally.shown(8))
        batch = with_truth(self.spec, batch, training=False)
        shown = outputs["turns" if "turns" in outputs else "positions"].shape[1]
        patches = AsFloats()(batch["image"][:, :shown])
        centres = outputs.get("positions", batch["offset"])[:, :shown].flatten(0, 1)
        seen = crop(patches, 64, 0.5, centres, outputs["turns"].flatten(0, 1) if "turns" in outputs else None)
        captions = ("point", "same point", "another point", "no point" if "positions" in outputs else "another point")
        images = seen[:, 0, :, :, None].expand(-1, -1, -1, 3)
        tiles = [drawing.tile(image, captions[index % shown]) for index, image in enumerate(images)]
        return drawing.sheet(tiles, 2 * shown)


def _routed(head: Head, patches: Tensor, centres: Tensor, describe: Callable[[Tensor], Tensor]) -> Outputs:
    """In `joint`, the orientation learns from the distance of the matching pair alone, and the others from the rest.

    `ori_surrogate` is zero, and has that distance's gradient at the orientation's weights and nowhere else.
    """
    fixed = {name: parameter.detach() for name, parameter in head.ori.named_parameters()}
    turns = torch.func.functional_call(head.ori, fixed, (patches, centres))
    turns = turns if turns.requires_grad else turns.requires_grad_()
    descriptors = describe(turns).unflatten(0, (-1, 3))
    (turn_grad,) = torch.autograd.grad(
        losses.distance(descriptors[:, 0], descriptors[:, 1]).sum(), turns, retain_graph=True
    )
    surrogate = (head.ori(patches, centres.detach()) * turn_grad).view(-1, 6).sum(1)
    return {"turns": turns.view(-1, 3, 2), "descriptors": descriptors, "ori_surrogate": surrogate - surrogate.detach()}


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
