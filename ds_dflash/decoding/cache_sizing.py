"""Sizes the KV cache, and with it the batch, to the memory that is free."""

import gc
from collections.abc import Sequence

import psutil
import torch

from ds_dflash.decoding.draft_length import MAX_ROUND_TOKENS
from ds_dflash.decoding.model_runner import ModelRunner, RoundShape, SequenceInput
from ds_dflash.decoding.scheduler import HEADROOM_PAGES, pages_for
from ds_dflash.errors import UserError, setting_name
from ds_dflash.kernels.paged import PAGE

PREFILL_TOKENS = 4096
"""The most tokens in one prefill pass."""
USUAL_TOKENS = 768
"""The length assumed for a sequence when memory is divided between recurrent states and pages."""
MIN_SEQUENCE_TOKENS = 4096
"""The cache must hold a sequence of this length, or a full context if that is shorter.

A longer context is only a limit, which few sequences reach, so no memory is set aside for it."""

# Besides the cache, a GPU must hold the activations of a prefill, those of the CUDA graphs, and
# those of a new graph's warm-up, and leave some memory to CUDA itself.
_ACTIVATION_PEAKS = 3
_CUDA_RESERVE_BYTES = 768 * 2**20
_LONG_SEQUENCE_SHARE = 1 / 4
"""At most this share of the memory is withheld from recurrent states for one long sequence."""


class NoRoomForCache(UserError):
    """The weights and a batch's activations leave too little memory for the KV cache."""


def size_cache(
    runner: ModelRunner,
    largest_rounds: Sequence[RoundShape],  # of the whole batch, then any other to profile
    context_pages: int,  # the pages that a sequence of the greatest allowed length takes
    cache_tokens: int | None,
    memory_share: float,  # the fraction of the device's memory that this process may use
) -> int:
    """Allocate the runner's cache, and return how many sequences can run at once.

    The cache holds ``cache_tokens``, or by default what there is room for. It has one more page and
    one more batch slot, for the dummy sequences that pad a batch. By default it may hold less than
    one full context.
    """
    cache = runner.cache
    batch_size, draft_tokens = largest_rounds[0]
    if cache_tokens is not None or runner.device.type != "cuda":
        runner.warm_up(RoundShape(1, draft_tokens))  # gives the cache its layers
    if cache_tokens is not None:
        cache.resize(1 + max(pages_for(cache_tokens), context_pages), 1 + batch_size)
        return batch_size

    free = _profile_free_bytes(runner, largest_rounds, context_pages * PAGE, memory_share)
    min_pages = min(pages_for(MIN_SEQUENCE_TOKENS) + HEADROOM_PAGES, context_pages)
    min_bytes = cache.page_bytes * (min_pages + 1)
    if cache.slot_bytes:
        usual_pages = min(pages_for(USUAL_TOKENS), context_pages)
        sequence_bytes = cache.slot_bytes + cache.page_bytes * usual_pages
        one_context_bytes = cache.page_bytes * (context_pages + 1)
        withheld = max(min_bytes, min(one_context_bytes, int(free * _LONG_SEQUENCE_SHARE)))
        room = free - cache.slot_bytes - withheld
        batch_size = max(1, min(batch_size, room // sequence_bytes))
    pages = (free - cache.slot_bytes * (batch_size + 1)) // cache.page_bytes - 1
    if pages < min_pages:
        needed = min_bytes + 2 * cache.slot_bytes
        raise NoRoomForCache(
            f"Beside the weights, {runner.device} has {max(free, 0) / 2**30:.1f} GiB for the "
            f"cache, but one sequence of {min_pages * PAGE:,} tokens takes {needed / 2**30:.1f}. "
            f"Lower {setting_name('generate.context_tokens')}, or free some memory."
        )
    useful_pages = batch_size * (context_pages + HEADROOM_PAGES)
    if runner.device.type != "cuda":
        # Cached prefixes fill every page in time, and the host's memory is not ours alone.
        useful_pages = max(context_pages, batch_size * (min_pages + HEADROOM_PAGES))
    cache.resize(1 + min(pages, useful_pages), 1 + batch_size)
    return batch_size


def largest_drafting_round(batch_size: int, lengths: Sequence[int]) -> RoundShape:
    """Of the rounds that the picker may choose, the one that reads the most tokens."""
    shapes = [RoundShape(min(batch_size, MAX_ROUND_TOKENS // (each + 1)), each) for each in lengths]
    return max(shapes, key=lambda shape: shape.batch_size * (shape.draft_tokens + 1))


def _profile_free_bytes(
    runner: ModelRunner,
    largest_rounds: Sequence[RoundShape],
    context_tokens: int,
    memory_share: float,
) -> int:
    """Return the memory that the cache may take.

    On a GPU it runs the largest passes that there will be, on dummy tokens, to measure their peak.
    They also compile the models and give the cache its layers.
    """
    device = runner.device
    if device.type != "cuda":
        return int(psutil.virtual_memory().available * memory_share / 2)
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    prompt_len = PREFILL_TOKENS // min(largest_rounds[0].batch_size, PREFILL_TOKENS // 8)
    dummy = SequenceInput(
        tokens=[0] * prompt_len,
        cached_len=0,
        pages=[0] * pages_for(prompt_len),
        slot=0,
        uniforms=[0.0],
    )
    runner.prefill([dummy] * (PREFILL_TOKENS // prompt_len))
    for shape in largest_rounds:
        runner.warm_up(shape)
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)

    image_peak = 0
    if runner.images:
        torch.cuda.reset_peak_memory_stats(device)
        features = runner.images.vision.encode_largest_picture(context_tokens)
        # The features of one pass are still held while the next one's images are encoded.
        held = features.embeddings.nbytes * (1 + len(features.deeper))
        del features
        image_peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        image_peak += held

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    left_of_share = int(total * memory_share) - torch.cuda.memory_reserved(device)
    return min(free, left_of_share) - _ACTIVATION_PEAKS * peak - image_peak - _CUDA_RESERVE_BYTES
