"""The run folder, and everything that follows it: progress, MLflow and the report."""
