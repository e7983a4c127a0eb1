"""One file per benchmark: a folder of predictions is scored against its truth, without torch."""
