"""What the task types on videos share: clips, streams and their frames. It is no task type itself."""
