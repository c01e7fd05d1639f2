"""Interpreting records as conversations. A new input layout is added in ``layouts.py``."""
