"""What one would use instead: a plain PyTorch loop, Lightning, and Ray Train with Ray Data.

So that all learn the same, they borrow raytrain's heads, losses, sample order, augmentation and first weights.
Each decodes its files whole at every use, and augments them in its loader's processes. None validates or saves.
"""

import copy
import io
import os
import time
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import nn

from raytrain.data.decoders import IGNORE, ImageDecoder, MaskDecoder
from raytrain.data.labels.keypoints import PatchDecoder
from raytrain.data.split import Split
from raytrain.devices import CPU
from raytrain.encoders.base import NO_ENCODER
from raytrain.encoders.catalogue import build_encoder
from raytrain.engine.streams import describer
from raytrain.host import core_count
from raytrain.plan.samplers import TABLE_ROWS
from raytrain.plan.schedules import rate_factor
from raytrain.recipe.loading import load_recipe
from raytrain.runs.preparing import prepare
from raytrain.splits import datasets


class PlainImage(ImageDecoder):
    def __call__(self, content):
        return self.resized(Image.open(io.BytesIO(content)).convert("RGB"))


class PlainMask(MaskDecoder):
    def __call__(self, content):
        mask = np.atleast_3d(Image.open(io.BytesIO(content)).resize(self.size[::-1], Image.Resampling.NEAREST))
        classes = np.full(self.size, IGNORE, np.uint8)
        for value, index in self.coding.meanings.items():
            classes[(mask == value).all(-1)] = index
        return classes


class Batches(torch.utils.data.Dataset):
    """An item is one step's batch."""

    def __init__(self, job, encoder):
        ((name, data),) = job.data.items()
        self.task, self.steps, (_, self.describe) = (
            data.task,
            job.steps,
            describer(name, data.input_data, job.recipe.seed),
        )
        self.augment = self.task.input.train_transform(encoder, data.train.fields(self.task.geometry), CPU)
        plain, decoders = {ImageDecoder: PlainImage, MaskDecoder: PlainMask}, data.train.reader.decoders
        decoders = {key: plain.get(type(each), type(each))(**vars(each)) for key, each in decoders.items()}
        self.split = Split(data.train.reader.root, data.train.table, decoders, 0, 0)
        if isinstance(decoders["image"], PatchDecoder):  # everyone cuts patches out beforehand
            datasets.fill_caches(job.data)
            self.split = data.train

    def __len__(self):
        return self.steps

    def __getitem__(self, step):
        described = self.describe(np.arange(self.task.spec.batch) + step * self.task.spec.batch)
        block = self.split.joined(described, self.split.reader.read(self.split.request(described[TABLE_ROWS].ravel())))
        batch = {key: torch.tensor(values) for key, values in block.items()}
        return self.task.augmented(self.augment(batch, 1.0))


class Network(nn.Module):
    def __init__(self, job, layout):
        super().__init__()
        ((name, self.task),) = job.tasks.items()
        self.maps_of, self.layout = NO_ENCODER, layout
        if self.task.input.uses_encoder:
            self.maps_of = build_encoder(job.recipe.encoder, job.recipe.input_sizes(), pretrained=False)
        features = self.maps_of.features
        self.encoder, self.heads = self.maps_of.network, nn.ModuleDict({name: self.task.head(features)})
        self.load_state_dict(job.initial_weights, strict=False)
        for module in self.task.spec.frozen_modules:
            self.heads[name].get_submodule(module).requires_grad_(False)
        self.to(memory_format=layout)

    def forward(self, batch):
        task, maps = self.task, self.maps_of(batch["image"].contiguous(memory_format=self.layout))
        outputs = {key: each.float() for key, each in task.outputs(*self.heads.values(), maps, batch).items()}
        with torch.autocast(batch["row"].device.type, enabled=False):
            terms = {**task.losses(outputs, batch), **(task.batch_losses(batch | outputs) if task.gathered else {})}
            counts = {term: each.sum().clamp(min=1) for term, each in task.counts(batch).items()}
            losses = [
                each.sum() / counts.get(term, len(each)) for term, each in terms.items() if term not in task.readings
            ]
        return sum(losses)


@dataclass
class Peer:
    """`tuned` adds channels_last and a fused optimiser, and `compiled` adds torch.compile."""

    keys: dict
    tuned: bool = False
    compiled: bool = False

    def __post_init__(self):
        recipe = load_recipe(self.keys)
        self.job, _ = prepare(recipe, print)
        self.network = Network(self.job, torch.channels_last if self.tuned else torch.contiguous_format)
        self.batches, self.is_mixed = Batches(self.job, self.network.maps_of), recipe.precision == "bfloat16"
        self.device, self.losses, self.times = "cuda" if torch.cuda.is_available() else "cpu", [], {}
        if self.compiled:
            self.network.encoder.compile()

    def optimizer(self):
        recipe, trained = self.job.recipe, [each for each in self.network.parameters() if each.requires_grad]
        groups = [{"params": [p for p in trained if p.ndim > 1]}, {"params": [p for p in trained if p.ndim < 2]}]
        groups[0]["weight_decay"], groups[1]["weight_decay"] = recipe.optimizer.weight_decay, 0
        optimizer = torch.optim.AdamW(groups, recipe.optimizer.lr, fused=self.tuned or None)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(recipe.schedule, step, self.job.steps)
        )

    def loader(self):
        options = {"num_workers": core_count(), "multiprocessing_context": "fork", "pin_memory": self.device == "cuda"}
        return torch.utils.data.DataLoader(self.batches, batch_size=None, **options)

    def note(self, loss):
        """Rows as in `metrics.jsonl`."""
        self.losses.append(loss.detach())
        if len(self.losses) % (every := self.job.recipe.every.log) == 0:
            mean = torch.stack(self.losses[-every:]).mean().item()
            self.times[len(self.losses)] = {"step": len(self.losses), "seconds": time.time(), "loss": mean}

    def loop(self, batches, network):
        optimizer, schedule = self.optimizer()
        for batch in batches:
            with torch.autocast(self.device, torch.bfloat16, enabled=self.is_mixed):
                loss = network({key: each.to(self.device, non_blocking=True) for key, each in batch.items()})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            self.note(loss)
        return list(self.times.values())


def plain(peer):
    torch.backends.cudnn.benchmark = True
    return peer.loop(peer.loader(), peer.network.to(peer.device))


def lightning(peer):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = peer.network

        def training_step(self, batch):
            return self.network(batch)

        def on_train_batch_end(self, outputs, batch, index):
            peer.note(outputs["loss"])

        def configure_optimizers(self):
            optimizer, schedule = peer.optimizer()
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    precision = "bf16-mixed" if peer.is_mixed else "32-true"
    trainer = lightning.Trainer(max_epochs=1, devices=1, precision=precision, benchmark=True, barebones=True)
    trainer.fit(Module(), peer.loader())
    return list(peer.times.values())


def ray_train(peer):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import tempfile

    import ray.data
    import ray.train.torch

    size, batches = peer.batches.task.spec.batch, copy.copy(peer.batches)

    def load(rows):
        batch = batches[int(rows["id"][0])]
        batch["image"] = batch["image"].unflatten(0, (size, -1))  # every column needs a row per sample
        return {key: each.contiguous().numpy() for key, each in batch.items()}

    def train():
        shard = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=size)
        flattened = (batch | {"image": batch["image"].flatten(0, 1)} for batch in shard)
        return peer.loop(flattened, ray.train.torch.prepare_model(peer.network))

    ray.init(num_cpus=2 * core_count(), ignore_reinit_error=True)  # or the worker would leave none for Ray Data
    with tempfile.TemporaryDirectory() as folder:
        trainer = ray.train.torch.TorchTrainer(
            train,
            datasets={"train": ray.data.range(len(batches)).map_batches(load, batch_size=1)},
            dataset_config=ray.train.DataConfig(execution_options=ray.data.ExecutionOptions(preserve_order=True)),
            scaling_config=ray.train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": core_count()}),
            run_config=ray.train.RunConfig(storage_path=folder),
        )
        return trainer.fit().return_value
