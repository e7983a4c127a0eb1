"""Columns keep their dtype from the decoder to the batch, and move with the image by their geometry."""

import io
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch

from raytrain import InputError
from raytrain.data.augment import DRAWS, Augmenter, Normalizer
from raytrain.data.fields import Field
from raytrain.data.prefetcher import read_here
from raytrain.data.split import Split
from raytrain.devices import CPU
from raytrain.engine.gpu_cache import upload_split
from raytrain.recipe.input_spec import Augment
from raytrain.recipe.task_spec import TaskSpec
from raytrain.storage import StoragePath

DEPTHS = np.random.default_rng(0).uniform(0, 30_000, (5, 3, 7))


@dataclass(frozen=True)
class Npy:
    dtype: str
    shape = (3, 7)

    def __call__(self, content):
        return np.load(io.BytesIO(content))


def split_of(folder, arrays, dtype):
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array)
    table = pa.table({"depth": [f"{index}.npy" for index in range(len(arrays))], "name": ["text"] * len(arrays)})
    return Split(StoragePath.parse(folder), table, {"depth": Npy(dtype)}, 1, 1 << 30)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int16"])
def test_values_are_the_same_from_the_file_from_the_cache_and_on_the_device(tmp_path, dtype):
    expected = DEPTHS.astype(dtype)
    split, rows = split_of(tmp_path, expected, dtype), np.array([4, 0, 2])
    decoded = split.read(rows)["depth"]
    assert not split.scan(len(split))
    for file in tmp_path.iterdir():
        file.unlink()
    for found in (decoded, split.read(rows)["depth"], upload_split(split, read_here, CPU)["depth"].numpy()[rows]):
        np.testing.assert_array_equal(found, expected[rows], strict=True)


def test_floats_travel_through_ray_data(tmp_path, cluster):
    from raytrain.data.ray_source import RaySource

    split = split_of(tmp_path, DEPTHS, "float32")
    (block,) = RaySource()(split.reader, [split.request(np.arange(5))])
    np.testing.assert_array_equal(block["depth"], DEPTHS.astype(np.float32), strict=True)


def test_values_that_the_dtype_would_change_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"0\.npy: its decoder gave 40000, but int16 holds whole numbers"):
        split_of(tmp_path, [np.full((3, 7), 40_000)], "int16").read(np.arange(1))


def test_a_geometry_must_fit_its_column(tmp_path):
    split = split_of(tmp_path, DEPTHS, "float32")
    assert split.fields({"depth": "mask"})["depth"] == Field((3, 7), np.dtype(np.float32), "mask")
    for geometry, message in [({"name": "mask"}, "names name"), ({"depth": "map"}, "'map' is none of")]:
        with pytest.raises(InputError, match=message):
            split.fields(geometry)


def test_a_map_of_floats_moves_as_a_mask_does_and_is_nan_outside_the_image():
    generator = torch.Generator().manual_seed(0)
    masks = torch.randint(200, (8, 24, 32), dtype=torch.uint8, generator=generator)
    batch = {"image": torch.zeros(8, 24, 32, 3, dtype=torch.uint8), "mask": masks, "depth": masks / 7}
    fields = {name: Field((24, 32), batch[name].numpy().dtype, "mask") for name in ("mask", "depth")}
    spec = TaskSpec.model_construct(augment=Augment(flip=0.5, scale=(0.5, 1.2), rotate=30), crop=None)
    augment = Augmenter(spec, fields, Normalizer([0] * 3, [1] * 3, None), CPU)
    moved = augment(batch | {"draws": torch.rand(8, DRAWS, generator=generator)})
    assert 0.1 < moved["depth"].isnan().float().mean() < 0.9
    expected = torch.where(moved["mask"] == 255, torch.nan, moved["mask"] / 7)
    torch.testing.assert_close(moved["depth"], expected, rtol=0, atol=0, equal_nan=True)
