"""The resolved config, the two roles, the trainer, the optimizer and checkpoints."""
