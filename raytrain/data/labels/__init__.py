"""Boxes, lanes and keypoints, as formats, tasks and scorers all know them."""
