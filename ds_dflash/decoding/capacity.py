"""Sizing the cache to the memory that is free."""

import gc

import psutil
import torch

from ds_dflash.decoding.device_loop import DeviceLoop, Work
from ds_dflash.decoding.pages import pages_for
from ds_dflash.errors import UserError

PREFILL_TOKENS = 4096
"""The most that one pass over prompts reads."""
USUAL_TOKENS = 768
"""Where recurrent states and pages compete, each sequence is given pages for this many."""
_SPARE_BYTES, _PEAKS = 3 << 28, 3
"""Besides the cache, the GPU holds a prefill, the graphs' own memory, the rehearsal of a new graph, and CUDA's."""


def size_cache(
    loop: DeviceLoop, batch_size: int, most_pages: int, tokens: int | None, share: float
) -> int:
    """Give the loop's cache ``tokens``, or else what there is room for. Returns the sequences that can run at once.

    ``most_pages`` are those of one full context, and ``share`` is this process's part of the device.
    """
    cache = loop.cache
    if tokens is not None:
        loop.rehearse(1)
        cache.resize(1 + max(pages_for(tokens), most_pages), 1 + batch_size)
        return batch_size
    free = _free_bytes(loop, batch_size, share)
    usual = cache.seat_bytes + cache.page_bytes * min(pages_for(USUAL_TOKENS), most_pages)
    if cache.seat_bytes:
        room = free - cache.seat_bytes - cache.page_bytes * (most_pages + 1)
        batch_size = max(1, min(batch_size, room // usual))
    pages = (free - cache.seat_bytes * (batch_size + 1)) // cache.page_bytes - 1
    if pages < most_pages:
        need = cache.page_bytes * (most_pages + 1) + 2 * cache.seat_bytes
        raise UserError(
            f"Beside the weights, {loop.device} has {max(free, 0) / 2**30:.1f} GiB for the cache, but one full context "
            f"takes {need / 2**30:.1f}. Lower generate.context_tokens, or free some memory."
        )
    cache.resize(1 + min(pages, batch_size * most_pages), 1 + batch_size)
    return batch_size


def _free_bytes(loop: DeviceLoop, batch_size: int, share: float) -> int:
    """On a GPU it runs the largest passes that there will be, on padding. That also makes the stores, and compiles."""
    device = loop.device
    if device.type != "cuda":
        loop.rehearse(1)
        return int(psutil.virtual_memory().available * share / 2)
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    each = PREFILL_TOKENS // min(batch_size, PREFILL_TOKENS // 8)
    loop.prefill([Work([0] * each, 0, [0] * pages_for(each), 0, [0.0])] * (PREFILL_TOKENS // each))
    loop.rehearse(loop.most_rows)
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return (
        min(free, int(total * share) - torch.cuda.memory_reserved(device))
        - _PEAKS * peak
        - _SPARE_BYTES
    )
