"""Train DFlash drafters for speculative decoding."""
