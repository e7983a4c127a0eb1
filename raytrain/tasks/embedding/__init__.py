"""Unit vectors whose cosine tells identities apart."""
