"""A sentence for an image or a video."""
