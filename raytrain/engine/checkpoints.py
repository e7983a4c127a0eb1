"""Checkpoints on disk: `step-<n>/` with `weights.safetensors`, `training.safetensors` and `checkpoint.json`.

`checkpoint.json` is written last and holds the other files' checksums. A folder without it is not a checkpoint, which
makes saving atomic on object storage too. Nothing here is pickled.
"""

import dataclasses
import json
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytrain.engine.scoreboard import Scoreboard
from raytrain.engine.state import State
from raytrain.errors import refuse_newer
from raytrain.storage import Place

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
MANIFEST, WEIGHTS, TRAINING = "checkpoint.json", "weights.safetensors", "training.safetensors"
Tensors = dict[str, "Tensor"]
_NAME = r"step-(\d{8,})"


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint in memory. The next one takes its place there."""

    state: State
    about: dict[str, Any]
    files: dict[str, Tensors]


@dataclass(frozen=True)
class Checkpoint:
    folder: Place
    state: State
    about: dict[str, Any]
    """The tasks' classes and data fingerprints, and what the run was trained on."""
    checksums: dict[str, int]

    @classmethod
    def open(cls, folder: Place) -> "Checkpoint":
        try:
            manifest = json.loads((folder / MANIFEST).read())
            refuse_newer(manifest["format"], FORMAT, folder)
            if manifest.pop("checksum") != _checksum(manifest):
                raise ValueError("its checksum does not match")
            return cls(folder, State(**manifest["state"]), manifest["about"], manifest["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{folder / MANIFEST} is damaged ({error})") from None

    def read(self, name: str) -> bytes:
        try:
            content = (self.folder / name).read()
        except FileNotFoundError:
            raise Damaged(f"{self.folder / name} is missing") from None
        if zlib.crc32(content) != self.checksums[name]:
            raise Damaged(f"{self.folder / name} is damaged (its checksum does not match)")
        return content

    def tensors(self, name: str) -> Tensors:
        import safetensors.torch

        return safetensors.torch.load(self.read(name))


class Checkpoints:
    def __init__(self, folder: Place) -> None:
        self.folder, self.scoreboard = folder, Scoreboard(folder)

    def place(self, step: int) -> Place:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Of the checkpoints that were written to their end."""
        if self.folder.is_local:  # a listing of all files would race with pruning
            return [step for step in self._begun() if (self.place(step) / MANIFEST).is_file()]
        names = (re.fullmatch(rf"{_NAME}/{MANIFEST}", self.folder.relative(path)) for path in self.folder.files())
        return sorted(int(name[1]) for name in names if name)

    def latest(self, say: Callable[[str], None] = lambda _: None, verify: bool = True) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        for step in reversed(self._begun()):
            if not (self.place(step) / MANIFEST).is_file():
                say(f"The checkpoint of step {step} was not written to its end; passing over it.")
                continue
            try:
                checkpoint = Checkpoint.open(self.place(step))
                for name in checkpoint.checksums if verify else ():
                    checkpoint.read(name)
                return checkpoint
            except Damaged as error:
                say(f"{error}; passing over that checkpoint.")
        return None

    def best(self) -> Checkpoint | None:
        latest = self.latest(verify=False)
        best = latest and (self.scoreboard.read().best_step or latest.state.best_step)
        return Checkpoint.open(self.place(best)) if best and best in self.steps() else latest

    def write(self, snapshot: Snapshot) -> None:
        from raytrain.engine.staging import safetensors_pieces

        folder, checksums = self.place(snapshot.state.step), dict.fromkeys(snapshot.files, 0)
        for name, tensors in snapshot.files.items():
            with (folder / name).writing() as file:
                for piece in safetensors_pieces(tensors):
                    file.write(piece)
                    checksums[name] = zlib.crc32(piece, checksums[name])
        state = dataclasses.asdict(snapshot.state)
        manifest = {"format": FORMAT, "state": state, "about": snapshot.about, "files": checksums}
        (folder / MANIFEST).write(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode())

    def prune(self, latest: int, best: int | None, expects_watcher: bool = False) -> None:
        steps = self.steps()
        self._keep_only({*steps[-latest:], best, *self.scoreboard.spared(steps, expects_watcher)})

    def drop_after(self, step: int) -> None:
        """Remove what a resume at `step` has passed over."""
        self._keep_only([each for each in self.steps() if each <= step])

    def _keep_only(self, steps: Collection[int | None]) -> None:
        for step in self._begun():
            if step not in steps:
                (self.place(step) / MANIFEST).remove()
                self.place(step).remove()

    def _begun(self) -> list[int]:
        names = (re.fullmatch(_NAME, folder.name) for folder in self.folder.folders())
        return sorted(int(name[1]) for name in names if name)


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())
