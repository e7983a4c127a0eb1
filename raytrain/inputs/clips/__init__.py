"""Clips of video as an input: which frames make one, and how they are augmented together."""
