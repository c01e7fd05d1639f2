"""Tuning Python's garbage collector, in the processes that are ours alone."""

import atexit
import gc

_COLLECTIONS_BEFORE_A_FULL_ONE = 1000


def avoid_full_collections() -> None:
    """Spare the collector its walks through all that torch and the other libraries define.

    Those take seconds while they are imported, and again at exit, and free next to nothing. Young
    objects are collected as often as before.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BEFORE_A_FULL_ONE)
    atexit.register(gc.freeze)
