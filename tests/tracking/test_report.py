"""`report.html` and MLflow's own pages, in a real browser; and what `profile=true` shows."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import recipe, rows, save_image, task, train
from playwright.sync_api import expect, sync_playwright

import raytrain
from raytrain import registry
from raytrain.tracking.profile import Profile

CLASSES = ["<script>document.title='hacked'</script>", "mAP@0.5"]


@pytest.fixture(scope="module")
def page():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        yield browser.new_page(viewport={"width": 1300, "height": 900})


@pytest.fixture(scope="module")
def run(tmp_path_factory, mlflow_template):
    folder = tmp_path_factory.mktemp("odd")
    shutil.copy(mlflow_template, folder / "mlflow.db")
    for number in range(20):
        save_image(folder / f"images/<b>{number}.png", number)
        (folder / f"images/<b>{number}.txt").write_text("0 0.3 0.3 0.4 0.4\n1 0.7 0.7 0.4 0.4")
    (folder / "train.txt").write_text("".join(f"images/<b>{at}.png\t{CLASSES[at % 2]}\n" for at in range(20)))
    mining = {"schedule": "smooth", "step": 10}
    tasks = {
        "kind": task(
            "classification", data={"format": "image_list", "root": folder, "val_fraction": 0.3}, mining=mining
        ),
        "where": task("detection", data={"format": "yolo", "root": folder, "classes": CLASSES}),
    }
    return train(folder / "run", recipe(tasks, steps=20, selection="random", tracking={"mlflow": True}))


def test_the_report_is_whole_and_users_text_stays_text(run, page):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url := Path(run.folder, "report.html").as_uri())
    assert ([asked for asked in requests if not asked.startswith("data:")], errors, page.title()) == ([url], [], "run")
    assert page.locator("script, b").count() == 0
    confused = [
        table.locator("tr > th:first-child").all_text_contents()[1:] for table in page.locator(".confusion").all()
    ]
    assert confused == [CLASSES, [*CLASSES, "(nothing)"]]
    counts = [int(cell) for cell in page.locator(".confusion").first.locator("td").all_text_contents()]
    assert (sum(counts), (counts[0] + counts[3]) / 6) == (6, pytest.approx(run.metrics["val/kind/accuracy"]))
    for text in ("share of the steps", "mining ratio", "worst validation", "bottleneck", "images/<b>", "ap50/mAP@0.5"):
        expect(page.get_by_text(text).first).to_be_visible()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4


@pytest.mark.slow
def test_mlflows_own_page_shows_the_run(run, page, mlflow_template):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "ui", "--workers", "1", "--port", str(port), "--backend-store-uri"]
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    options = {"cwd": Path(run.folder).parent, "env": variables, "start_new_session": True}
    with subprocess.Popen([*command, "sqlite:///mlflow.db"], **options) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            page.goto(f"http://127.0.0.1:{port}/#/experiments/1/runs/{run.mlflow_run_id}")
            for text in ("Finished", "val/kind/accuracy", "val/where/ap50/mAP_0.5"):
                expect(page.get_by_text(text).first).to_be_attached(timeout=60_000)
            assert page.title() != "hacked"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_every_task_type_shows_its_worst_samples_first(tmp_path):
    train(tmp_path, recipe({kind: task(kind) for kind in registry.TASK_TYPES}, steps=2))
    for kind in registry.TASK_TYPES:
        errors = [error for _, error in json.loads((tmp_path / f"details/{kind}.json").read_text())["worst"]]
        assert errors and errors == sorted(errors, reverse=True)
        assert (tmp_path / f"details/{kind}-worst.png").stat().st_size > 1000


def test_a_profile_adds_up_names_the_slow_task_and_leaves_a_trace(tmp_path, capsys):
    mining = {"schedule": "step", "base": 2, "step": 100}
    tasks = {"quick": task("classification", mining=mining), "slow": task("probes:Probe", pause=0.2)}
    raytrain.train(recipe(tasks, profile=True), workers=0, out=tmp_path)
    assert "The bottleneck is the forward and backward passes of slow" in capsys.readouterr().out
    times = Profile.of(rows(tmp_path)).milliseconds
    assert times["slow", "forward"] > 200 and times["quick", "mining"] > 0 and ("slow", "mining") not in times
    assert sum(times.values()) <= max(row["speed/step_ms"] for row in rows(tmp_path))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event.get("name") for event in events].count("backward/slow") == 3
