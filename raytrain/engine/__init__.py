"""The training loop. It knows no task type, no Ray and no MLflow."""
