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

from raytrain.checkpoint.scoreboard import Scoreboard
from raytrain.checkpoint.train_state import TrainState
from raytrain.errors import InputError, refuse_newer
from raytrain.object_store import best_effort
from raytrain.storage import StoragePath, whole_name

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2
MANIFEST, WEIGHTS, TRAINING = "checkpoint.json", "weights.safetensors", "training.safetensors"
Tensors = dict[str, "Tensor"]
EXPORT_KEY = "raytrain"
_NAME = r"step-(\d{8,})"


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint in memory. The next one takes its place there."""

    state: TrainState
    about: dict[str, Any]
    files: dict[str, Tensors]


@dataclass(frozen=True)
class Checkpoint:
    folder: StoragePath
    state: TrainState
    about: dict[str, Any]
    """The tasks' classes and data fingerprints, and what the run was trained on."""
    checksums: dict[str, int]

    @classmethod
    def open(cls, folder: StoragePath) -> "Checkpoint":
        try:
            manifest = json.loads((folder / MANIFEST).read())
            refuse_newer(manifest["format"], FORMAT, folder)
            if manifest.pop("checksum") != _checksum(manifest):
                raise ValueError("its checksum does not match")
            return cls(folder, TrainState(**manifest["state"]), manifest["about"], manifest["files"])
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
    def __init__(self, folder: StoragePath) -> None:
        self.folder, self.scoreboard = folder, Scoreboard(folder)

    def path_of(self, step: int) -> StoragePath:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Of the checkpoints that were written to their end."""
        if self.folder.is_local:  # a listing of all files would race with pruning
            return [step for step in self._begun() if (self.path_of(step) / MANIFEST).is_file()]
        names = (re.fullmatch(rf"{_NAME}/{MANIFEST}", self.folder.relative(path)) for path in self.folder.files())
        return sorted(int(name[1]) for name in names if name)

    def latest(self, say: Callable[[str], None] = lambda _: None, verify: bool = True) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        for step in reversed(self._begun()):
            if not (self.path_of(step) / MANIFEST).is_file():
                say(f"The checkpoint of step {step} was not written to its end; passing over it.")
                continue
            try:
                checkpoint = Checkpoint.open(self.path_of(step))
                for name in checkpoint.checksums if verify else ():
                    checkpoint.read(name)
                return checkpoint
            except Damaged as error:
                say(f"{error}; passing over that checkpoint.")
        return None

    def to_resume(self, say: Callable[[str], None], has_finished: bool) -> Checkpoint | None:
        """The newest whole checkpoint. A resume removes later ones, so it is refused where that would lose weights."""
        whole, written = self.latest(say), self.steps()
        later = [step for step in self._begun() if step > (whole.state.step if whole else -1)]
        later = [step for step in later if (self.path_of(step) / WEIGHTS).is_file()]
        for step in reversed(later):
            was_trimmed = step in written and not (self.path_of(step) / TRAINING).is_file()
            was_cut_short = step not in written and len(later) == 1 and not has_finished
            if was_trimmed or not (whole or was_cut_short):
                raise InputError(
                    f"{self.path_of(step)} has its weights, but not all that a resume needs: {TRAINING} or "
                    f"{MANIFEST} is missing or damaged. Restore it, or start a new run from those weights, with "
                    f"another --out and warm_start={self.path_of(step) / WEIGHTS}"
                )
        if has_finished and not whole:
            raise InputError(f"{self.folder} has no whole checkpoint left to resume from; choose another --out")
        return whole

    def best(self) -> Checkpoint | None:
        latest = self.latest(verify=False)
        best = latest and (self.scoreboard.read().best_step or latest.state.best_step)
        return Checkpoint.open(self.path_of(best)) if best and best in self.steps() else latest

    def write(self, snapshot: Snapshot) -> None:
        from raytrain.checkpoint.staging import safetensors_pieces

        folder, checksums = self.path_of(snapshot.state.step), dict.fromkeys(snapshot.files, 0)
        for name, tensors in snapshot.files.items():
            with (folder / name).writing() as file:
                for piece in safetensors_pieces(tensors):
                    file.write(piece)
                    checksums[name] = zlib.crc32(piece, checksums[name])
        state = dataclasses.asdict(snapshot.state)
        manifest = {"format": FORMAT, "state": state, "about": snapshot.about, "files": checksums}
        (folder / MANIFEST).write(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode())

    def prune(self, latest: int, state: TrainState, expects_watcher: bool = False) -> None:
        steps = self.steps()
        self._keep_only(
            {*steps[-latest:], state.best_step, state.peak_step, *self.scoreboard.spared(steps, expects_watcher)}
        )

    def drop_after(self, step: int) -> None:
        """Remove what a resume at `step` has passed over."""
        self._keep_only([kept for kept in self.steps() if kept <= step])

    def _keep_only(self, steps: Collection[int | None]) -> None:
        for step in self._begun():
            if step not in steps:
                self._remove(self.path_of(step))

    def _remove(self, folder: StoragePath) -> None:
        """Without what a user has put there. The manifest goes first, since it vouches for the others."""
        files = folder.children()
        ours = [file for file in files if whole_name(file.name) in (MANIFEST, WEIGHTS, TRAINING)]
        for file in sorted(ours, key=lambda file: file.name != MANIFEST):
            file.remove()
        if len(ours) == len(files):
            with best_effort():  # a store may allow deleting objects, but not their folder's marker
                folder.remove()

    def _begun(self) -> list[int]:
        names = (re.fullmatch(_NAME, folder.name) for folder in self.folder.folders())
        return sorted(int(name[1]) for name in names if name)


def description_of(export: bytes) -> Any:
    """What a safetensors export holds in place of a manifest."""
    header = json.loads(export[8 : 8 + int.from_bytes(export[:8], "little")])
    return json.loads(header["__metadata__"][EXPORT_KEY])


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())
