"""A whole run around the trainer: start-up, warm-up, monitoring, the export, and how it ends."""
