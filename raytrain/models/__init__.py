"""The multi-task model, its batch-norm statistics, and warm starts."""
