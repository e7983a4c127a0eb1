import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.device import Batch
from raytrain.data.samples import Dataset
from raytrain.encoders.base import Features
from raytrain.errors import InputError
from raytrain.plan.order import ByIdentity, Order
from raytrain.tasks import drawing, tables
from raytrain.tasks.base import Look, Outputs, Tally, Task
from raytrain.tasks.embedding.losses import batch_hard_triplet
from raytrain.tasks.embedding.ranking import Entries, compare, ranking_scores
from raytrain.tasks.embedding.spec import EmbeddingSpec

_PREVIEW_QUERIES, _PREVIEW_RANKS = 5, 8


class Head(nn.Module):
    def __init__(self, channels: int, dim: int | None, identities: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels, dim, bias=False) if dim else nn.Identity()
        self.neck = nn.BatchNorm1d(dim or channels)
        self.centres = nn.Parameter(0.01 * torch.randn(identities, dim or channels))

    def forward(self, maps: list[Tensor]) -> Outputs:
        with torch.autocast(maps[-1].device.type, enabled=False):  # half precision cannot tell close cosines apart
            embedding = functional.normalize(self.neck(self.project(maps[-1].float().mean((2, 3)))))
            return {"embedding": embedding, "cosines": embedding @ functional.normalize(self.centres).T}


class Embedding(Task):
    Spec = EmbeddingSpec
    spec: EmbeddingSpec
    columns = ("image", "label")
    gathered = ("embedding", "label")
    metric_names = ("rank1", "map", "map_trapezoid", "rank5", "rank10", "rank20", "queries")

    def prepare(self, dataset: Dataset) -> tuple[pa.Table, pa.Table]:
        train, val = (dataset.train, dataset.val) if dataset.val else self._split_by_identity(dataset.train)
        self.classes = tables.label_names(train)
        needed = max(2, self.spec.batch // self.spec.per_identity)
        if len(self.classes) < needed:
            raise InputError(
                f"a batch of {self.spec.batch} with per_identity {self.spec.per_identity} needs {needed} identities, "
                f"but the training split has {len(self.classes)}. Lower batch or raise per_identity. "
                "An identity is one individual, not a kind of object"
            )
        return tables.encoded(train, self.classes), _with_roles(val)

    def _split_by_identity(self, table: pa.Table) -> tuple[pa.Table, pa.Table]:
        labels = tables.label_indices(table, tables.label_names(table))
        images = np.bincount(labels)
        identities = tables.shuffled(len(images), self.spec.data)
        count = max(2, int(len(images) * self.spec.data.val_fraction))
        held = np.isin(labels, identities[images[identities] > 1][:count])
        return table.filter(~held), table.filter(held)

    def order(self, key: int) -> Order:
        spec = self.spec
        return ByIdentity(self.train["label"].to_numpy(), spec.batch // spec.per_identity, spec.per_identity, key)

    def head(self, features: Features) -> nn.Module:
        return Head(features.channels[-1], self.spec.dim, len(self.classes))

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        logits, smoothing = self.spec.scale * outputs["cosines"], self.spec.label_smoothing
        loss = functional.cross_entropy(logits, batch["label"], reduction="none", label_smoothing=smoothing)
        return {"softmax": self.spec.softmax * loss} if self.spec.softmax else {}

    def batch_losses(self, gathered: Batch) -> dict[str, Tensor]:
        loss = batch_hard_triplet(gathered["embedding"], gathered["label"])
        return {"triplet": self.spec.triplet * loss} if self.spec.triplet else {}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        kept = {name: batch[name] for name in ("label", "camera", "is_query", "in_gallery")}
        return Tally(rows={"embedding": outputs["embedding"], **kept})

    def metrics(self, tally: Tally) -> dict[str, float]:
        entries = _entries(tally)
        return ranking_scores(entries[tally.rows["is_query"]], entries[tally.rows["in_gallery"]])

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        entries = _entries(tally)
        queries, gallery = (tally.rows[role].nonzero()[:, 0] for role in ("is_query", "in_gallery"))
        queries = queries[drawing.spread(len(queries), _PREVIEW_QUERIES)]
        cosines, good, wrong = compare(entries[queries], entries[gallery])
        shown = min(_PREVIEW_RANKS, int((good | wrong).sum(1).min()))
        nearest = torch.where(good | wrong, cosines, -torch.inf).topk(shown).indices
        tiles = []
        for index, (query, ranked) in enumerate(zip(queries.tolist(), nearest.tolist(), strict=True)):
            first, *others = look([query, *gallery[ranked].tolist()])[0]["image"]
            tiles.append(drawing.tile(first, "query"))
            for image, entry in zip(others, ranked, strict=True):
                colour = drawing.RIGHT if good[index, entry] else drawing.WRONG
                tiles.append(drawing.tile(image, f"{cosines[index, entry]:.2f}", colour))
        return drawing.sheet(tiles, shown + 1)


def _entries(tally: Tally) -> Entries:
    return Entries(tally.rows["embedding"], tally.rows["label"], tally.rows["camera"])


def _with_roles(val: pa.Table) -> pa.Table:
    """Without a query split every image queries the others, and without cameras each image is its own."""
    table, names = tables.encoded(val, tables.label_names(val)), val.column_names
    labels = table["label"].to_numpy()
    cameras = val["camera"].to_numpy() if "camera" in names else np.arange(len(val))
    is_query = val["is_query"].to_numpy() if "is_query" in names else np.ones(len(val), bool)
    in_gallery = ~is_query if "is_query" in names else is_query
    seen_by: dict[int, set[int]] = {}
    for label, camera in zip(labels[in_gallery], cameras[in_gallery], strict=True):
        seen_by.setdefault(label, set()).add(camera)
    queries = zip(labels[is_query], cameras[is_query], strict=True)
    if not any(other != camera for label, camera in queries for other in seen_by.get(label, ())):
        raise InputError("no validation identity has a second image from another camera, so nothing can be matched")
    return pa.table(
        {"image": val["image"], "label": labels, "camera": cameras, "is_query": is_query, "in_gallery": in_gallery}
    )
