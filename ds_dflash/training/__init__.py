"""The trainer, where its rows come from, the ZeRO engine, the optimizer and checkpoints."""
