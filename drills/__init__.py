"""Failures on a real cluster of several nodes. Run each as root with `python -m drills.<name>`, or `make drills`."""
