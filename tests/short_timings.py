"""No test asserts anything about a CPU's speed, so the timings of decoding there are as short as they can be."""

from ds_dflash.evaluation import speed


def shorten():
    speed._STRETCHES = 2
    speed._MOST_EXTENSION = 1
    speed._TIMED_S["cpu"] = 0
    speed._COPIED_BYTES["cpu"] = 1 << 20
