"""Boxes of any number of classes."""
