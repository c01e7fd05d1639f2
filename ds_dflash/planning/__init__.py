"""Memory, time and the best split of the ranks."""
