"""Logs a run's delivered model to MLflow."""

import tempfile
from pathlib import Path

from raytrain.checkpoint.store import Checkpoint
from raytrain.errors import InputError
from raytrain.tracking.mlflow_run import MlflowRun, patient_with_uploads

MODEL_NAME = "model"


def log_model(remote: MlflowRun, checkpoint: Checkpoint) -> None:
    """Once per step. `runs:/<id>/model` is the one of the highest step, so none of a later step may stay."""
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import Model

    from raytrain.serving import pyfunc
    from raytrain.serving.network import ExportedModel
    from raytrain.serving.trained import Trained

    client, step, run = remote.client, checkpoint.state.step, remote.client.get_run(remote.id)
    logged_steps = {output.model_id: output.step for output in (run.outputs.model_outputs if run.outputs else ())}
    models = client.search_logged_models([run.info.experiment_id], f"source_run_id = '{remote.id}'")
    ours = {model.model_id: logged_steps.get(model.model_id, -1) for model in models if model.name == MODEL_NAME}
    for superseded in (model_id for model_id, logged_at in ours.items() if logged_at > step):
        client.delete_logged_model(superseded)
    if step in ours.values():
        return
    trained = Trained.of_checkpoint(checkpoint)
    try:
        network = ExportedModel(trained)
    except InputError:  # it takes vectors, and so has no exported form
        return
    logged = client.create_logged_model(run.info.experiment_id, MODEL_NAME, remote.id)
    ids = {"model_uuid": logged.model_id, "model_id": logged.model_id, "run_id": remote.id}
    try:
        with tempfile.TemporaryDirectory() as folder, patient_with_uploads():
            about = Model(artifact_path=logged.artifact_location, **ids)
            pyfunc.save(trained, network, Path(folder, MODEL_NAME), about)
            client.log_model_artifacts(logged.model_id, str(Path(folder, MODEL_NAME)))
    except BaseException:
        client.delete_logged_model(logged.model_id)
        raise
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(remote.id, [LoggedModelOutput(logged.model_id, step)])
