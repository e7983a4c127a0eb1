"""Validation: metrics and previews, during training or of stored weights."""
