"""The commands that make a run: init, check, train, resume and inspect."""
