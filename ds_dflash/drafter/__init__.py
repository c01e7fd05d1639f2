"""The drafter: its function, its loss and its files. Nothing here knows of ranks."""
