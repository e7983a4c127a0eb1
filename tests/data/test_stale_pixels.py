"""The cache and the reader serve what the files and the decoder give now, or refuse."""

import importlib
import os
import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from raytrain import InputError
from raytrain.data import cache
from raytrain.data.decoders import ImageDecoder, PartsDecoder
from raytrain.data.split import Split
from raytrain.storage import StoragePath

ROWS = np.arange(2)
DECODER = """
from dataclasses import dataclass
import numpy as np
import level_helper

OFFSET = 1

@dataclass(frozen=True)
class Level:
    shape: tuple

    def __call__(self, content):
        return np.full(self.shape, level_helper.gain() + OFFSET + 100, np.uint8)
"""
HELPER = "def gain():\n    return 10\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_CACHE", str(tmp_path / "cache"))
    for folder, level in (("a", 50), ("b", 200)):
        (tmp_path / folder).mkdir()
        Image.new("L", (4, 4), level).save(tmp_path / folder / "0.bmp")
        os.utime(tmp_path / folder / "0.bmp", ns=(10**18, 10**18))


def split_of(folder, decoder=None):
    table = pa.table({"image": ["a/0.bmp", "b/0.bmp"]})
    return Split(StoragePath.parse(folder), table, {"image": decoder or ImageDecoder((4, 4))}, 1, 1 << 30)


def levels(split):
    return split.read(ROWS)["image"].reshape(2, -1)[:, 0].tolist()


def test_swapped_folders_of_equal_sizes_and_times_are_decoded_again(tmp_path):
    assert levels(before := split_of(tmp_path)) == [50, 200]
    for old, new in ("ac", "ba", "cb"):
        (tmp_path / old).rename(tmp_path / new)
    assert levels(after := split_of(tmp_path)) == [200, 50]
    assert np.array_equal(before.stamps["image"], after.stamps["image"])


@pytest.mark.parametrize(
    ("old", "new", "level"),
    [("+ 100", "+ 120", 131), ("OFFSET = 1", "OFFSET = 2", 112), ("return 10", "return 30", 131)],
)
def test_an_edit_of_a_decoder_its_constants_or_its_helpers_is_seen(tmp_path, monkeypatch, old, new, level):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def split_after_import(*change):
        for module, source in (("level_helper", HELPER), ("level_decoder", DECODER)):
            (tmp_path / f"{module}.py").write_text(source.replace(*change))
            sys.modules.pop(module, None)
        importlib.invalidate_caches()
        return split_of(tmp_path, importlib.import_module("level_decoder").Level((4, 4)))

    assert levels(first := split_after_import("", "")) == [111, 111]
    assert split_after_import("", "").reader.caches == first.reader.caches
    assert levels(split_after_import(old, new)) == [level, level]


def test_an_eviction_in_the_middle_of_a_read_costs_no_pixels(tmp_path, monkeypatch):
    split = split_of(tmp_path)
    split.scan(2)
    mapped = cache.Cache._map

    def evicted_and_opened_by_another_thread(self):
        mapping = mapped(self)
        self.path.unlink()
        mapped(self)
        return mapping

    monkeypatch.setattr(cache.Cache, "_map", evicted_and_opened_by_another_thread)
    assert levels(split) == [50, 200]


@dataclass(frozen=True)
class Constant:
    value: float
    shape = (4, 4)

    def __call__(self, content):
        return np.full(self.shape, self.value)


class ConstantParts(PartsDecoder, Constant):
    def parts(self, file, contexts, out):
        out[:] = np.full(self.shape, self.value)


@pytest.mark.parametrize("decoder", [Constant, ConstantParts])
@pytest.mark.parametrize("value", [300.0, 0.5, -1, np.nan])
def test_a_decoders_values_are_not_wrapped_or_truncated(tmp_path, decoder, value):
    assert levels(split_of(tmp_path, decoder(255.0))) == [255, 255]
    with pytest.raises(InputError, match=rf"a/0\.bmp: its decoder gave {value:g}, but uint8 holds whole numbers"):
        split_of(tmp_path, decoder(value)).scan(1)
