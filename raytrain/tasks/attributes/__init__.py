"""Flags, categories, numbers and tags of an image, from the columns of a table."""
