import posixpath
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.samples import Dataset
from raytrain.data.split import Split
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError
from raytrain.inputs.base import Input
from raytrain.plan.samplers import IdentitySampler, Sampler
from raytrain.recipe.task_spec import DataSpec
from raytrain.tasks import drawing, tables
from raytrain.tasks.base import Diagnostics, Look, Outputs, Tally, Task, declared
from raytrain.tasks.embedding import losses, ranking
from raytrain.tasks.embedding.reporter import FeatureReporter
from raytrain.tasks.embedding.spec import EmbeddingSpec
from raytrain.tasks.reporting import png
from raytrain.tasks.splitters import Splitter, hold_out

_PREVIEW_QUERIES, _PREVIEW_RANKS = 5, 8
_MAX_QUERIES_JUDGED = 4096
_PROTOCOL = ("label", "camera", "is_query", "in_gallery", "tracklet")


class Head(nn.Module):
    def __init__(self, spec: EmbeddingSpec, channels: int, identities: int) -> None:
        super().__init__()
        self.pooling, width = spec.pooling, spec.dim or channels
        self.project = nn.Linear(channels, width, bias=False) if spec.dim else nn.Identity()
        self.neck = nn.BatchNorm1d(width) if spec.neck else nn.Identity()
        self.centres = nn.Parameter(0.01 * torch.randn(identities, width))
        self.scale = nn.Parameter(torch.zeros(1)) if spec.scale == "learned" else spec.scale

    def embed(self, maps: list[Tensor]) -> Tensor:
        with torch.autocast(maps[-1].device.type, enabled=False):  # half precision cannot tell close cosines apart
            last = maps[-1].float()
            pooled = last.amax((2, 3)) if self.pooling == "max" else last.mean((2, 3))
            pooled = pooled + last.amax((2, 3)) if self.pooling == "both" else pooled
            return functional.normalize(self.neck(self.project(pooled)))

    def forward(self, maps: list[Tensor]) -> Outputs:
        features = self.embed(maps)
        with torch.autocast(features.device.type, enabled=False):
            scale = functional.softplus(self.scale) if isinstance(self.scale, Tensor) else self.scale
            logits = scale * features @ functional.normalize(self.centres).T
        return {"features": features, "logits": logits, "scale": scale * torch.ones_like(logits[:, 0])}


class IdentitySplitter(Splitter):
    def __call__(self, samples: pa.Table, spec: DataSpec) -> tuple[pa.Table, pa.Table]:
        """Whole identities: with `hold_out: shuffled` and `split_seed: 1234`, those of DeepSORT's trainer."""
        names = tables.label_names(_identified(samples))
        has_pairs = np.bincount(tables.label_indices(_identified(samples), names)) > 1
        identities = pa.table({"label": pa.array(names, samples["label"].type)})
        if spec.hold_out == "shuffled":
            order = np.random.RandomState(spec.split_seed % 2**32).permutation(len(names))
            chosen = identities.take(order[has_pairs[order]][: max(2, int(len(names) * spec.val_fraction))])
        else:
            chosen = identities.filter(has_pairs)
            chosen = hold_out(chosen, spec, column="label", least=2)[1] if len(chosen) > 2 else chosen
        held = pc.is_in(samples["label"], chosen["label"].combine_chunks())
        return samples.filter(pc.invert(held)), samples.filter(held)


class IdentityInput(Input):
    def sampler(self, table: pa.Table, key: int) -> Sampler:
        spec = self.spec
        return IdentitySampler(table["label"].to_numpy(), spec.batch, spec.per_identity, spec.false_alarms, key)


class RankingDiagnostics(Diagnostics):
    def class_counts(self, split: Split) -> dict[str, int]:
        """Of training alone: the identities that are scored are others."""
        return {} if "is_query" in split.table.column_names else tables.counted(split.table["label"], self.classes)

    def errors(self, tally: Tally) -> Tensor:
        """By how much a query is nearer to a wrong entry than to any good one."""
        entries, rows = tally.derived(_tracklets)
        queries, in_gallery = (tally.rows[role][rows].nonzero()[:, 0] for role in ("is_query", "in_gallery"))
        gallery, errors = entries[in_gallery], torch.full((len(tally),), -torch.inf)
        for some in queries[drawing.spread(len(queries), _MAX_QUERIES_JUDGED)].split(256):
            cosines, *kinds = ranking.compare(entries[some], gallery)
            good, wrong = (torch.where(kind, cosines, -torch.inf).amax(1) for kind in kinds)
            errors[rows[some]] = torch.where(good.isfinite(), wrong - good, -torch.inf)
        return errors

    def files(self, tally: Tally, look: Look) -> Iterator[tuple[str, bytes]]:
        for row, tiles in _rankings(tally, look, len(tally)):
            file = tally.split.table["image"][row].as_py()
            name = f"{row:06d}-{posixpath.basename(file)}" if isinstance(file, str) else f"{row:06d}"
            yield f"queries/{name}.png", png(drawing.sheet(tiles, len(tiles)))


class Embedding(Task):
    Spec = EmbeddingSpec
    Input = IdentityInput
    Diagnostics = RankingDiagnostics
    Reporter = FeatureReporter
    splitter = IdentitySplitter(by="label", kept_apart=("image", "label"))
    spec: EmbeddingSpec
    replayable = True
    columns = ("image", "label")
    gathered = ("features", "label")
    readings = ("accuracy", "scale", "plain_triplet", "plain_magnet", "hardest_positive", "hardest_negative", "active")
    metric_names: tuple[str, ...] = (
        *("rank1", "map", "map_trapezoid", "rank5", "rank10", "rank20", "queries"),
        *("cmc1", "cmc5", "cmc10", "cmc20", "threshold", "threshold_recall", "threshold_false_accepts"),
    )

    def __init__(self, spec: EmbeddingSpec) -> None:
        super().__init__(spec)
        self.metric_names += ("rerank_rank1", "rerank_map") if spec.rerank else ()
        self.directions = declared(
            self.metric_names, falling=["threshold_false_accepts"], neither=["queries", "threshold"]
        )

    def learn(self, dataset: Dataset) -> None:
        self.classes = tables.label_names(_identified(dataset.train))
        self.input.keep_class_names_true(self.classes)

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        if not training:
            return _with_roles(_identified(samples))
        if self.spec.false_alarms and len(_identified(samples)) == len(samples):
            raise InputError("false_alarms: no training image has a negative label, such as those in a folder -1")
        samples = samples if self.spec.false_alarms else _identified(samples)
        labels = pc.index_in(samples["label"], pa.array(self.classes, pa.large_string())).fill_null(-1)
        return pa.table({"image": samples["image"], "label": labels.cast(pa.int64())})

    def head(self, features: Features) -> nn.Module:
        return Head(self.spec, features.channels[-1], len(self.classes))

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        return {"features": head.embed(maps)}  # type: ignore[operator]

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        if not self.spec.softmax:
            return {}
        logits, labels, smoothing = outputs["logits"], batch["label"], self.spec.label_smoothing
        loss = functional.cross_entropy(logits, labels, ignore_index=-1, reduction="none", label_smoothing=smoothing)
        terms = {"softmax": self.spec.softmax * loss, "accuracy": (logits.argmax(1) == labels).float()}
        return terms | {"scale": outputs["scale"]} if self.spec.scale == "learned" else terms

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return dict.fromkeys(("softmax", "accuracy"), (batch["label"] >= 0).float()) if self.spec.false_alarms else {}

    def batch_losses(self, gathered: Batch) -> dict[str, Tensor]:
        features, labels = gathered["features"], gathered["label"]
        positive, negative = losses.hardest_distances(features, labels)
        plain = {"triplet": losses.soft_margin(positive, negative), "magnet": losses.magnet(features, labels)}
        terms = {name: weight * loss for name, loss in plain.items() if (weight := getattr(self.spec, name))}
        terms |= {f"plain_{name}": loss for name, loss in plain.items()}
        terms |= {"hardest_positive": positive, "hardest_negative": negative.clamp(max=2)}
        terms["active"] = (plain["triplet"] >= 1e-5).float()
        return {name: losses.of_anchors(values, labels) for name, values in terms.items()}

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        return Tally(rows={"features": outputs["features"], **{name: batch[name] for name in _PROTOCOL}})

    def metrics(self, tally: Tally) -> dict[str, float]:
        entries, rows = tally.derived(_tracklets)
        queries, gallery = (entries[tally.rows[role][rows]] for role in ("is_query", "in_gallery"))
        scores = ranking.ranking_scores(queries, gallery) | ranking.suggested_threshold(queries, gallery)
        # Distractors share a label, but nobody asks for them.
        scores |= ranking.single_shot_scores(entries[torch.isin(entries.labels, queries.labels)], self.spec.galleries)
        if self.spec.rerank:
            from raytrain.tasks.embedding.reranking import reranked

            again = ranking.ranking_scores(queries, gallery, reranked(queries.features, gallery.features))
            scores |= {f"rerank_{name}": again[name] for name in ("rank1", "map")}
        return scores

    def preview(self, tally: Tally, look: Look) -> Image.Image:
        rankings = [tiles for _, tiles in _rankings(tally, look, _PREVIEW_QUERIES)]
        shown = min(map(len, rankings))
        return drawing.sheet([tile for tiles in rankings for tile in tiles[:shown]], shown)


def _rankings(tally: Tally, look: Look, most: int) -> Iterator[tuple[int, list[Image.Image]]]:
    """Queries' rows, each with tiles of itself and of its nearest entries."""
    entries, rows = tally.derived(_tracklets)
    queries, in_gallery = (tally.rows[role][rows].nonzero()[:, 0] for role in ("is_query", "in_gallery"))
    gallery = entries[in_gallery]
    shown = [int((rows == row).nonzero()) for row in tally.shown(most)] if tally.worst_first else None
    for query in shown or queries[drawing.spread(len(queries), most)].tolist():
        cosines, good, wrong = (matrix[0] for matrix in ranking.compare(entries[[query]], gallery))
        ranked = (
            torch.where(good | wrong, cosines, -torch.inf).topk(min(_PREVIEW_RANKS, int((good | wrong).sum()))).indices
        )
        first, *others = look(rows[[query, *in_gallery[ranked].tolist()]].tolist())[0]["image"]
        tiles = [
            drawing.tile(image, f"{cosines[entry]:.2f}", drawing.RIGHT if good[entry] else drawing.WRONG)
            for image, entry in zip(others, ranked, strict=True)
        ]
        yield int(rows[query]), [drawing.tile(first, "query"), *tiles]


def _identified(samples: pa.Table) -> pa.Table:
    is_alarm = pc.match_substring_regex(samples["label"], r"^-\d+$")
    return samples.filter(pc.invert(is_alarm)) if pc.any(is_alarm).as_py() else samples


def _tracklets(tally: Tally) -> tuple[ranking.Entries, Tensor]:
    """One entry per tracklet, with the mean direction of its frames, and the row of its first frame."""
    _, firsts, which = map(torch.from_numpy, np.unique(tally.rows["tracklet"], return_index=True, return_inverse=True))
    features = tally.rows["features"]
    features = functional.normalize(features.new_zeros(len(firsts), features.shape[1]).index_add_(0, which, features))
    return ranking.Entries(features, tally.rows["label"][firsts], tally.rows["camera"][firsts]), firsts


def _with_roles(samples: pa.Table) -> pa.Table:
    """Without a query split every image queries the others. Without tracklets or cameras, each image is its own."""

    def column(name: str, default: np.ndarray) -> np.ndarray:
        return samples[name].to_numpy() if name in samples.column_names else default

    labels = tables.label_indices(samples, tables.label_names(samples))
    tracklets = column("tracklet", np.arange(len(samples)))
    cameras, is_query = column("camera", tracklets), column("is_query", np.ones(len(samples), bool))
    in_gallery = column("in_gallery", is_query)
    seen_by: dict[int, set[int]] = {}
    for label, camera in zip(labels[in_gallery], cameras[in_gallery], strict=True):
        seen_by.setdefault(label, set()).add(camera)
    queries = zip(labels[is_query], cameras[is_query], strict=True)
    if not any(other != camera for label, camera in queries for other in seen_by.get(label, ())):
        raise InputError("no identity to score has a second image from another camera, so nothing can be matched")
    columns = dict(zip(_PROTOCOL, (labels, cameras, is_query, in_gallery, tracklets), strict=True))
    return pa.table({"image": samples["image"], **columns})
