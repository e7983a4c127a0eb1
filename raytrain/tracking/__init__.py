"""What follows a run folder: progress, MLflow and the report."""
