"""Chunked prefill: prompts are packed into passes, and cut where one is full."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_dflash.decoding.model_runner import SequenceInput
from ds_dflash.decoding.scheduler import Request
from ds_dflash.target.vision import Vision


class PrefillPasses(NamedTuple):
    passes: list[list[SequenceInput]]
    last_chunks: list[int]
    """For each request, the index of its last chunk, counted over all passes."""


def pack_prefill(
    admitted: Sequence[tuple[Request, int]], pass_tokens: int, vision: Vision | None
) -> PrefillPasses:
    """``admitted`` has each request with the number of its tokens that are cached already.

    It draws the random number for each response's first token.
    """

    def last_cut(sequence: NDArray[np.int64] | None, stop: int) -> int:
        return vision.last_cut(sequence, stop) if vision and sequence is not None else stop

    passes: list[list[SequenceInput]] = []
    room = 0
    chunks = 0
    last_chunks = []
    for request, cached_len in admitted:
        tokens = request.tokens_to_prefill
        sequence = np.array(tokens) if request.image_ids else None
        # A preempted request samples nothing here, so it uses up no random number.
        uniform = 0.0 if request.tokens else request.rng.random()
        while cached_len < len(tokens):
            if last_cut(sequence, cached_len + room) <= cached_len:
                passes.append([])
                room = pass_tokens
            chunk = tokens[cached_len : last_cut(sequence, cached_len + room)]
            assert chunk, "an image that attends in both directions fits a pass"
            passes[-1].append(
                SequenceInput(chunk, cached_len, request.pages, request.slot, [uniform], sequence)
            )
            cached_len += len(chunk)
            room -= len(chunk)
            chunks += 1
        last_chunks.append(chunks - 1)
    return PrefillPasses(passes, last_chunks)
