"""The commands that use a trained model: eval, predict and export, here or on Ray."""
