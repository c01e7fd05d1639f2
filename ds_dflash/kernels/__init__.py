"""Fast operations for the target, the drafter and the decoding engine.

Each has a plain twin: the same function in plain PyTorch, which runs on a CPU and which the tests
compare it with. The ``_triton`` files are imported on first use, since Triton may be missing.
"""
