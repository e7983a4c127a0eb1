"""Backbones behind one feature-map interface."""
