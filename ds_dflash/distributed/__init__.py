"""Ranks, links, the schedule and failure detection. Nothing here knows of models."""
