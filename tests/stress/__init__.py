"""Runs that are too long for CI. Start one with `python -m tests.stress.NAME`."""
