"""What a user sees of a run: a live display on a terminal, plain lines elsewhere, and the closing table."""

import contextlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain.background import repeating
from raytrain.folders.metrics_file import MetricsTail, Row
from raytrain.folders.run import RunFolder
from raytrain.object_store import best_effort
from raytrain.storage import StoragePath
from raytrain.tracking.mlflow_sync import read_link

_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_LINES = 5.0
_HEADLINES = 2


class Display:
    def __init__(self, quiet: bool = False) -> None:
        # Bound to the real stream now, because Ray's output is later diverted. Users' text is never markup.
        self.console = Console(
            file=sys.stdout, quiet=quiet, markup=False, highlight=False, emoji=False, force_jupyter=False
        )
        self._errors = sys.stderr

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        """Even when quiet, and apart from the results."""
        print(message, file=self._errors, flush=True)

    def table(self, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self.console.print(table(columns, rows))

    @contextlib.contextmanager
    def live(self, draw: Callable[[], RenderableType], seconds: float = _POLL_SECONDS) -> Iterator[None]:
        """Call `draw` every `seconds`, and once at the end. A terminal shows what it returns."""
        live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

        def refresh() -> None:
            live.update(draw(), refresh=self.console.is_terminal)

        with live if self.console.is_terminal else contextlib.nullcontext():
            try:
                with repeating(refresh, seconds):
                    yield
            finally:
                with best_effort():
                    refresh()

    def progress(
        self, run: RunFolder, tasks: Sequence[str], first_step: int, steps: int
    ) -> AbstractContextManager[None]:
        progress = Progress(tasks, first_step, steps)
        tail = MetricsTail(run.metrics_file, first_step)
        printed_at = -_SECONDS_BETWEEN_LINES

        def draw() -> Group:
            nonlocal printed_at
            for row in tail.new_rows():
                progress.take(row)
                scores = progress.scores(row)
                if not self.console.is_terminal and (scores or time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES):
                    self.say(progress.line())
                    printed_at = time.monotonic()
                if scores:
                    self.say(f"step {row['step']} validation  {scores}")
            return progress.panel()

        return self.live(draw, run.root.poll_seconds(_POLL_SECONDS))

    def metrics(self, last: Mapping[str, float], best: Mapping[str, float], best_step: int | None) -> None:
        rows = []
        for name, value in last.items():
            task_and_metric = name.split("/", 2)[1:] if name.count("/") > 1 else ["all", "score"]
            rows.append([*task_and_metric, number(value), number(best.get(name))])
        self.table(["task", "metric", "last", f"delivered (step {best_step})"], rows)

    def next_commands(self, run: RunFolder, steps: int) -> None:
        folder = shlex.quote(str(run))
        self.say(f"Previews: {run.previews}\nReport:   {run.report_file}\n\nNext:")
        self.say(f"  {command('raytrain')} inspect {folder}")
        self.say(f"  {command('raytrain')} predict {folder} IMAGES --out predictions --overlays")
        self.say(f"  {command('raytrain')} export {folder} --out model.onnx")
        self.say(f"  {command('raytrain')} resume {folder} steps={2 * steps}")
        self.mlflow_command(run.root)

    def mlflow_command(self, folder: StoragePath) -> None:
        link = read_link(folder)
        if link.uri and link.uri.startswith("http"):
            self.say(f"  open {link.uri} for the MLflow run {link.run_id}")
        elif link.uri:
            self.say(f"  {command('mlflow')} ui --backend-store-uri {shlex.quote(link.uri)}")


class Progress:
    """The newest metrics of a run."""

    def __init__(self, tasks: Sequence[str], first_step: int, steps: int) -> None:
        self.tasks, self.steps = tasks, steps
        self.latest: Row = {"step": first_step}
        self._first: Row | None = None

    def take(self, row: Row) -> None:
        self.latest |= row
        self._first = self._first or row

    def scores(self, row: Row) -> str:
        parts = []
        for task in self.tasks:
            names = [name for name in row if name.startswith(f"val/{task}/")][:_HEADLINES]
            if names:
                parts.append(f"{task}: " + " ".join(f"{name.split('/', 2)[2]} {number(row[name])}" for name in names))
        return "  ".join(parts)

    def line(self) -> str:
        return f"step {self.latest['step']}/{self.steps}  {self._losses()}  {self._speed()}"

    def panel(self) -> Group:
        top = Table.grid(padding=(0, 2))
        top.add_row(f"step {self.latest['step']}/{self.steps}", ProgressBar(self.steps, self.latest["step"], 40))
        return Group(top, Text(self._losses()), Text(self._speed()))

    def _losses(self) -> str:
        return "loss " + " ".join(f"{task} {number(self.latest.get(f'train/{task}/loss'))}" for task in self.tasks)

    def _speed(self) -> str:
        now, first = self.latest, self._first
        if first is None:
            return "starting the workers"
        since = first if now["step"] > first["step"] else {"step": 0, "seconds": 0}
        left = (self.steps - now["step"]) * (now["seconds"] - since["seconds"]) / (now["step"] - since["step"])
        skipped = f"  {now['train/skipped']} non-finite steps skipped" if now["train/skipped"] else ""
        speed = f"{now['speed/samples_per_second']:,.0f} samples/s  {now['speed/data_wait']:.0%} waiting for data"
        return f"{speed}  {duration(left)} left{skipped}"


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    drawn = Table(box=None, pad_edge=False)
    for column in columns:
        drawn.add_column(Text(column), overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(str(cell)) for cell in row))
    return drawn


def number(value: float | None) -> str:
    if value is None or isinstance(value, int):
        return "-" if value is None else str(value)
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 or value == 0 else f"{value:.3g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def command(name: str) -> str:
    """How to call a program of this Python environment, which need not be activated."""
    beside = Path(sys.executable).with_name(name)
    if shutil.which(name) or not beside.exists():
        return name
    return shlex.quote(os.path.relpath(beside) if beside.is_relative_to(Path.cwd()) else str(beside))
