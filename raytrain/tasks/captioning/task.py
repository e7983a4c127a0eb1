from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.batch import Batch
from raytrain.data.samples import Dataset, array_column
from raytrain.encoders.base import Features, Maps
from raytrain.errors import InputError
from raytrain.inputs.clips.input import ClipInput
from raytrain.inputs.clips.sampler import ClipSampler, video_lengths
from raytrain.inputs.clips.spec import ClipSpec
from raytrain.plan.seeds import Indices
from raytrain.storage import StoragePath
from raytrain.tasks import drawing
from raytrain.tasks.base import Diagnostics, Look, Outputs, Tally, declared
from raytrain.tasks.captioning import scores, text
from raytrain.tasks.captioning.decoder import Decoder
from raytrain.tasks.captioning.reporter import CaptionReporter, spelled
from raytrain.tasks.captioning.spec import CaptioningSpec
from raytrain.tasks.clips.base import ClipTask

_PADDING = -1
_PREVIEW_WIDTH = 340


class CaptionSampler(ClipSampler):
    """Every caption once per epoch, each with a clip of its video."""

    def __init__(self, spec: ClipSpec, table: pa.Table, key: int) -> None:
        by_video = table["tokens"].drop_null().combine_chunks()
        super().__init__(spec, video_lengths(table), key, by_video.value_lengths().to_numpy())
        self.tokens = by_video.flatten().flatten().to_numpy().reshape(self.item_count, -1)

    def targets(self, positions: Indices) -> dict[str, np.ndarray]:
        return {"words": self.tokens[self.items(positions)].astype(np.int64)}


class CaptionInput(ClipInput):
    def sampler(self, table: pa.Table, key: int) -> CaptionSampler:
        return CaptionSampler(self.spec, table, key)


class CaptionDiagnostics(Diagnostics):
    def caption(self, sample: Batch) -> str:
        return " ".join(self.classes[word] for word in sample["words"].tolist() if word != _PADDING)

    def errors(self, tally: Tally) -> Tensor:
        pairs = zip(*tally.derived(self.task.references_and_candidates), strict=True)
        return torch.tensor([1 - scores.rouge_l(candidate, references) for references, candidate in pairs])


class Captioning(ClipTask):
    """Its `classes` are the vocabulary."""

    Spec = CaptioningSpec
    Input = CaptionInput
    Diagnostics = CaptionDiagnostics
    Reporter = CaptionReporter
    spec: CaptioningSpec
    replayable = True
    columns = ("image", "captions")
    remembered = ("classes", "widths", "word_width", "longest_written")
    readings = ("accuracy",)
    metric_names = ("cider", "bleu1", "bleu2", "bleu3", "bleu4", "rouge_l")
    directions = declared(metric_names)
    _vectors: np.ndarray | None = None

    def _words(self, captions: pa.ChunkedArray) -> list[list[list[str]]]:
        return [[text.words_of(caption, self.spec.replace) for caption in video] for video in captions.to_pylist()]

    def learn(self, dataset: Dataset) -> None:
        super().learn(dataset)
        spec, captions = self.spec, [words for video in self._words(dataset.train["captions"]) for words in video]
        self.classes = text.vocabulary_of(captions, spec.rare)
        if len(self.classes) == len(text.SPECIAL):
            raise InputError(f"no word is in the training captions more than {spec.rare} times; lower rare")
        self.longest_written = min(spec.longest, 1 + int(np.percentile(list(map(len, captions)), 99)))
        if spec.word_vectors:
            self._vectors = text.read_word_vectors(
                StoragePath.parse(spec.word_vectors), self.classes, spec.missing_vectors == "refuse"
            )
        self.word_width = spec.word_width if self._vectors is None else self._vectors.shape[1]

    def table(self, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
        table, videos = super().table(dataset, samples, training), self._words(samples["captions"])
        if not all(videos):
            raise InputError(f"{samples['name'][videos.index([])].as_py()} has no caption")
        if not training:
            return table
        numbers = {word: index for index, word in enumerate(self.classes)}
        captions = [words for video in videos for words in video]
        tokens = np.full((len(captions), 1 + min(self.spec.longest, max(map(len, captions)))), _PADDING, np.int32)
        for row, words in zip(tokens, captions, strict=True):
            ids = [numbers.get(word, numbers["UNK"]) for word in [*words[: self.spec.longest], "EOS"]]
            row[: len(ids)] = ids
        ends = np.cumsum([0, *map(len, videos)])
        # A large list is not one of the columns that every batch carries.
        lists = pa.LargeListArray.from_arrays(ends, array_column(tokens))
        firsts = pa.array(table["video"].to_numpy(), mask=table["name"].is_null().to_numpy())
        return table.drop_columns("captions").append_column("tokens", lists.take(firsts))

    def head(self, features: Features) -> nn.Module:
        decoder = Decoder(self.spec, self.stream_widths(features)[0], len(self.classes), self.word_width)
        if self._vectors is not None:
            decoder.embedding.weight.data[: len(self._vectors)].copy_(torch.from_numpy(self._vectors))
        return decoder

    def outputs(self, head: Any, maps: Maps, batch: Batch) -> Outputs:
        (seen,) = self.input.sequences(maps, batch, 1)
        if "words" in batch:
            return {"logits": head(seen, batch["words"].clamp(min=0))}
        return {"tokens": head.beam_search(seen, self.longest_written, self.spec.beam)}

    def served(self, head: nn.Module, maps: Maps) -> Outputs:
        return self.outputs(head, maps, {})

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        logits, words, smoothing = outputs["logits"], batch["words"], self.spec.label_smoothing
        loss = functional.cross_entropy(
            logits.flatten(0, 1), words.flatten(), ignore_index=_PADDING, reduction="none", label_smoothing=smoothing
        )
        return {"cross_entropy": loss.view_as(words).sum(1), "accuracy": (logits.max(2).indices == words).sum(1)}

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return dict.fromkeys(("cross_entropy", "accuracy"), (batch["words"] != _PADDING).sum(1))

    def tally(self, outputs: Outputs, batch: Batch) -> Tally:
        return Tally(rows={"tokens": outputs["tokens"]})

    def references_and_candidates(self, tally: Tally) -> tuple[list[list[list[str]]], list[list[str]]]:
        candidates = [spelled(tokens, self.classes) for tokens in tally.rows["tokens"].tolist()]
        return self._words(tally.split.table["captions"].drop_null()), candidates

    def metrics(self, tally: Tally) -> dict[str, float]:
        return scores.caption_scores(*tally.derived(self.references_and_candidates))

    def preview(self, tally: Tally, look: Look) -> Image.Image | None:
        if not self.input.uses_encoder:
            return None
        batch, outputs = look(tally.shown(8))
        tiles = []
        for clip, tokens in zip(batch["image"], outputs["tokens"].tolist(), strict=True):
            image = Image.fromarray(clip[len(clip) // 2].numpy())
            image = image.resize((_PREVIEW_WIDTH, round(_PREVIEW_WIDTH * image.height / image.width)))
            tiles.append(drawing.tile(np.asarray(image), " ".join(spelled(tokens, self.classes))))
        return drawing.sheet(tiles, 4)
