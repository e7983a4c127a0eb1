"""Ray at the edge: start-up, resources and TorchTrainer."""
