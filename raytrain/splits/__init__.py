"""From a task's `data` to its training and validation samples."""
