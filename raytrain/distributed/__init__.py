"""Collectives, and the all-reduce of gradients."""
