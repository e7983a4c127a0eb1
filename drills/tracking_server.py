"""MLflow's own server in a process of its own, behind a delay for uploads."""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import requests

from drills.rig import wait_until


def start(folder: Path, port: int) -> subprocess.Popen:
    """Each upload of weights takes as many seconds as the file `folder/delay` says."""

    def answers() -> bool:
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=2).ok
        except requests.RequestException:
            assert server.poll() is None
            return False

    command = [sys.executable, "-m", "drills.tracking_server", folder, str(port)]
    server = subprocess.Popen(command, cwd=Path(__file__).parent.parent, stderr=subprocess.DEVNULL)
    wait_until(answers, pause=0.2)
    return server


def serve(folder: Path, port: int) -> None:
    from mlflow.server import constants

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = f"sqlite:///{folder}/mlflow.db"
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = "mlflow-artifacts:/"
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = str(folder / "artifacts")
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    from mlflow.server import app
    from werkzeug.serving import make_server

    def delayed(environ, start_response):
        if environ["REQUEST_METHOD"] == "PUT" and environ["PATH_INFO"].endswith(".safetensors"):
            time.sleep(float((folder / "delay").read_text()) if (folder / "delay").exists() else 0)
        return app(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    make_server("127.0.0.1", port, delayed, threaded=True).serve_forever()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
