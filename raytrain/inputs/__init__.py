"""Kinds of input: how samples are drawn, augmented and handed to the encoder."""
