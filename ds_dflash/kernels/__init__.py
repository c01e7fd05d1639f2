"""Fast operations that the target and the drafter share, each beside its plain twin."""
