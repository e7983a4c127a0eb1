"""The rules that all formats share for finding splits, and the image that a label belongs to."""
