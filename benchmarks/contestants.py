"""Runs one contestant on some recipes, in a process of its own, and brings back what each run logged."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PEERS = {
    "plain loop": ("plain", {}),
    "Lightning": ("lightning", {}),
    "Ray Train": ("ray_train", {}),
    "tuned loop": ("plain", {"tuned": True}),
    "tuned Lightning": ("lightning", {"tuned": True}),
    "compiled Lightning": ("lightning", {"tuned": True, "compiled": True}),
}


@dataclass(frozen=True)
class Run:
    rows: list[dict[str, float]]
    """With `step`, `loss`, and `seconds` since the command was given."""
    seconds: float
    """Until its process ended."""

    def step_seconds(self, warm_up: int) -> float:
        """The last step is left out, since only raytrain validates there."""
        first, *_, last = (row for row in self.rows[:-1] if row["step"] >= warm_up)
        return (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])

    @property
    def last_loss(self) -> float:
        return statistics.fmean(row["loss"] for row in self.rows[-max(1, len(self.rows) // 4) :])


def run(contestant: str, recipes: list[dict]) -> list[Run]:
    """raytrain is `command line`, `Python` or `Ray job`, and starts with an empty cache."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, keys in enumerate(recipes):
            (folder / f"{index}.json").write_text(json.dumps(keys))
        command = [sys.executable, "-m", "benchmarks.contestants", contestant, name, str(len(recipes))]
        variables = os.environ | {"RAYTRAIN_CACHE": f"{name}/cache"}
        with contextlib.ExitStack() as stack:
            if contestant in ("command line", "Ray job"):
                command = [sys.executable, "-m", "raytrain", "train", f"{name}/0.json", "--out", f"{name}/0"]
            if contestant == "Ray job":
                variables |= stack.enter_context(_standing_cluster(folder, variables))
                command = [str(Path(sys.executable).with_name("ray")), "job", "submit", "--", *command]
            started = time.time()
            _call(command, variables)
            seconds = time.time() - started
        return [Run(_rows(folder / str(index), started), seconds) for index in range(len(recipes))]


def _call(command: list[str], variables: dict[str, str]) -> None:
    with tempfile.TemporaryFile("w+") as output:  # daemons would hold a pipe open
        if subprocess.run(command, env=variables, stdout=output, stderr=output).returncode:
            output.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{output.read()[-5000:]}")


@contextlib.contextmanager
def _standing_cluster(folder: Path, variables: dict[str, str]):
    from raytrain.host import core_count

    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # or Ray asks which cloud it is in
    own = {"HOME": str(folder), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    own |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HF_HOME": os.environ.get("HF_HOME", f"{Path.home()}/.cache/huggingface"),
    }
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--disable-usage-stats"]
    options = {
        "env": variables | own | {"PYTHONUNBUFFERED": "1"},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    with subprocess.Popen(
        [*command, f"--num-cpus={2 * core_count()}", f"--temp-dir={folder}/r"], text=True, **options
    ) as head:
        try:
            next(line for line in head.stdout if "--block" in line)
            yield own | {"RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265"}
        finally:
            head.terminate()


def _rows(out: Path, started: float) -> list[dict[str, float]]:
    if (logged := out / "metrics.jsonl").exists():
        rows = [json.loads(line) for line in logged.read_text().splitlines()]
        origin = logged.stat().st_mtime - rows[-1]["seconds"]  # the file was last written with its last row
        return [row | {"seconds": origin + row["seconds"] - started, "loss": row.get("train/a/loss")} for row in rows]
    return [row | {"seconds": row["seconds"] - started} for row in json.loads(out.with_suffix(".rows").read_text())]


def _main(contestant: str, folder: Path, count: int) -> None:
    files = [folder / f"{index}.json" for index in range(count)]
    if contestant in PEERS:
        from benchmarks import peers

        function, options = PEERS[contestant]
        for file in files:
            peer = peers.Peer(json.loads(file.read_text()), **options)
            file.with_suffix(".rows").write_text(json.dumps(getattr(peers, function)(peer)))
        return
    import raytrain

    for file in files:
        raytrain.train(file, out=file.with_suffix(""), quiet=True)


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
