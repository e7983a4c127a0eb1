"""Searches and population-based training on Ray Tune."""
