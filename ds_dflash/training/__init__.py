"""The job: the two loops, the DeepSpeed engine, checkpoints and tracking."""
