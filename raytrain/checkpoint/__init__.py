"""Checkpoints: their state, their files, and which are kept."""
