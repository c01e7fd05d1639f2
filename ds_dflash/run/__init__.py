"""A whole job around the trainer: its checks, its phases, and how it ends."""
