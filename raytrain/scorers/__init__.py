"""One file per benchmark: prediction files are scored against the ground truth, without torch."""
