"""The validated description of a run. Nothing here imports torch."""
