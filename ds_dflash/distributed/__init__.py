"""Ranks, links, warm-up turns and failure detection. Nothing here knows of models."""
