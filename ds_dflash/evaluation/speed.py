"""How fast decoding ran, and how fast it could run.

Plain decoding of one sequence reads the weights once for every token, so the device's memory
bandwidth limits it.
"""

import time
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from ds_dflash.decoding.cache_sizing import NoRoomForCache
from ds_dflash.decoding.engine import Engine
from ds_dflash.evaluation.intervals import ratio_margin
from ds_dflash.kernels.fp8 import FrozenLinear
from ds_dflash.target.facts import active_values

_COPIED_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}
_TIMINGS = 5
_STRETCHES = 8
_TIMED_S = {"cuda": 0.5, "cpu": 1.0}
"""How long decoding is timed, unless enough responses end sooner."""
_STEADY_MARGIN = 0.05
_MOST_EXTENSION = 4
"""While a pace's margin is above ``_STEADY_MARGIN``, its timing may grow so many times as long."""


class Pace(NamedTuple):
    """Decoding rounds per second, summed over the sequences of a batch."""

    rounds_per_s: float
    variation: float = 0.0
    """How much faster one half of the timing was than the other, as a share."""
    margin: float = 0.0
    """The ``ratio_margin`` of the pace, from a few stretches of the timing."""

    @classmethod
    def of(cls, readings: Sequence[tuple[int, float]]) -> "Pace":
        """Compute the pace from several readings of the rounds and the seconds so far."""
        rounds, seconds = readings[-1]
        early_rounds, early_seconds = readings[(len(readings) - 1) // 2]
        steps = np.diff([(0, 0.0), *readings], axis=0)
        stretches = np.array([part.sum(0) for part in np.array_split(steps, _STRETCHES)])
        margin = ratio_margin(stretches)
        if early_rounds in (0, rounds):
            return cls(rounds / seconds, margin=margin)
        early = early_rounds / early_seconds
        late = (rounds - early_rounds) / (seconds - early_seconds)
        return cls(rounds / seconds, max(early, late) / min(early, late) - 1, margin)


def time_rounds(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    responses: int,
    device: torch.device,
) -> Pace:
    """Time a batch of the ``prompts``, which is kept full by submitting them over and over.

    The ``engine`` needs ``times_rounds``. The timing may stop early, once so many ``responses``
    have ended. One whose speed varies goes on for longer, so that one stall decides nothing.
    """
    batch_size = len(prompts)
    indices = count()
    counts = engine.counts

    def submit() -> None:
        index = next(indices)
        engine.submit(index, prompts[index % len(prompts)], max_new_tokens, seed=index)

    def step() -> int:
        ended = engine.step()
        for _ in ended:
            submit()
        return len(ended)

    for _ in range(2 * batch_size):
        submit()
    step()
    if len(engine.scheduler.running) < batch_size:
        raise NoRoomForCache(
            f"The memory of {device} holds {len(engine.scheduler.running)} of these requests at a "
            f"time, so {batch_size} cannot be timed. Choose a smaller batch size."
        )
    step()  # The first rounds load their kernels.
    first_rounds = counts.rounds
    first_seconds = counts.seconds
    readings: list[tuple[int, float]] = []

    def read() -> int:
        ended = step()
        readings.append((counts.rounds - first_rounds, counts.seconds - first_seconds))
        return ended

    unfinished = max(responses, batch_size)
    while len(readings) < _STRETCHES or (
        readings[-1][1] < _TIMED_S[device.type] and unfinished > 0
    ):
        unfinished -= read()
    most_readings = _MOST_EXTENSION * len(readings)
    while len(readings) < most_readings and Pace.of(readings).margin > _STEADY_MARGIN:
        read()
    torch.get_device_module(device).synchronize(device)
    return Pace.of(readings)


def limit_tokens_per_s(model: Any) -> float:
    """The most tokens per second that plain decoding of one sequence could reach."""
    return bytes_per_s(model.device) / bytes_per_token(model)


def bytes_per_token(model: Any) -> int:
    """The bytes of weights that decoding one token reads. Of experts, only those it uses count."""
    text_config = model.config.get_text_config()
    embedding = model.get_input_embeddings().weight
    is_tied = embedding is model.get_output_embeddings().weight
    total = 0
    for name, weight in model.named_parameters():
        # A token reads only one row of the embedding, unless that is the head too.
        if weight is not embedding or is_tied:
            total += active_values(name, weight, text_config) * weight.itemsize
    # A ``FrozenLinear`` keeps its FP8 weights in ``cast``, which is not among the parameters.
    for module in model.modules():
        if isinstance(module, FrozenLinear):
            total += module.cast.nbytes
    return total


@cache
def bytes_per_s(device: torch.device) -> float:
    """The memory bandwidth in the best of several large copies, counting reads and writes."""
    source, copy = torch.zeros(2, _COPIED_BYTES[device.type], dtype=torch.uint8, device=device)
    synchronize = torch.get_device_module(device).synchronize
    repeats = 8 if device.type == "cuda" else 1
    seconds = []
    for _ in range(_TIMINGS):
        synchronize(device)
        started = time.perf_counter()
        for _ in range(repeats):
            copy.copy_(source)
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return 2 * repeats * source.nbytes / min(seconds)
