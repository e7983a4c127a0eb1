"""Keypoints and descriptors, by LIFT (Yi et al., 2016)."""
