"""One folder per task type, each implementing `base.Task`."""
