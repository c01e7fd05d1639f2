"""Saving a run, finding where to resume it, and exporting from it."""
