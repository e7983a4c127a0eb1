import gc
import os
from pathlib import Path

import pytest

# Set before Ray or MLflow is imported, which read them then.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
for name in (
    "RAY_ADDRESS",
    *(f"MLFLOW_{key}" for key in ("TRACKING_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID", "RUN_ID")),
):
    os.environ.pop(name, None)
# Ray's workers and other child processes import the classes that the tests define.
TEST_FOLDERS = sorted({str(file.parent) for file in Path(__file__).parent.rglob("test_*.py")})
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*TEST_FOLDERS, os.environ.get("PYTHONPATH")]))


# The tests run in two processes on as many cores, where a thread that spins while it waits would stall the other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OMP_NUM_THREADS"] = "1"
# Ray gives its workers a low priority, so that on a busy machine they would hardly run.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112

LONG_MODULES = ("test_ranks", "test_serving", "test_wheel")


def pytest_configure(config):
    """The other tests expect the CPU's exact results, and more workers than a machine has GPUs."""
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process has the Ray cluster, and a module's other tests stay together to share its fixtures.

    The longest groups start first, so that both processes end at about the same time.
    """
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if "cluster" in item.fixturenames else item.path.stem))
    items.sort(key=lambda item: ("cluster" not in item.fixturenames, item.path.stem not in LONG_MODULES))


def pytest_collection_finish():
    """The garbage collector need not walk through the imported libraries again and again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and `make test-gpu`")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RAYTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))  # holds the list of trusted code


@pytest.fixture(scope="session")
def real_data():
    if "RAYTRAIN_TEST_DATA" not in os.environ:
        pytest.skip("set RAYTRAIN_TEST_DATA to the folder of real data")
    return Path(os.environ["RAYTRAIN_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def cluster(private_cache, tmp_path_factory):
    """One Ray cluster for the whole session. Its CPUs hold four workers and their decoding."""
    pytest.importorskip("ray")
    from raytrain.cluster.session import ray_session

    with (tmp_path_factory.mktemp("ray") / "ray.log").open("w") as log, ray_session(None, 5, log):
        yield


@pytest.fixture(scope="session")
def mlflow_template(tmp_path_factory):
    """Creating a database takes seconds, so tests copy this one."""
    import mlflow

    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def mlflow_client(mlflow_template, tmp_path):
    """The store that a run in `tmp_path` uses by default."""
    import mlflow

    (tmp_path / "mlflow.db").write_bytes(mlflow_template.read_bytes())
    return mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")


@pytest.fixture
def without_noise(monkeypatch):
    """Any better score wins, as it would with very many validation samples."""
    from raytrain.evaluation import metrics

    monkeypatch.setattr(metrics, "_STANDARD_ERRORS", 0)
