"""Compile every kernel for GPUs that are not here, and hold its shared memory under each one's limit.

The kernels are reached through the functions that a run calls, so they have the tiles that it would choose.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from ds_dflash.device import has_fp8
from ds_dflash.drafter.batch import block_spans
from ds_dflash.kernels import attention, delta, fp8, merge_triton, paged, softmax, span_attention
from ds_dflash.kernels.experts import grouped_product
from ds_dflash.kernels.swiglu import swiglu_pass
from ds_dflash.kernels.tiles import is_tuned, shared_memory_bytes, widest_head
from ds_dflash.target.packing import causal_mask
from tests.absent_gpu import CUDA, Chip, Kernel, pretend, tensors_on_gpu, with_inductor

# The limits are those of the table of compute capabilities in NVIDIA's CUDA programming guide.
CHIPS = {
    "a100": Chip((8, 0), 163 * 1024),
    "l40s": Chip((8, 9), 99 * 1024),
    "h100": Chip((9, 0), 227 * 1024),
    "b200": Chip((10, 0), 227 * 1024),
    "rtx5090": Chip((12, 0), 99 * 1024),
}
_TENSOR_MEMORY_COLUMNS = 512
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_PADDED_HEAD_DIMS = (96, 192)
"""All kernels pad these to a power of 2, but inductor chooses other tiles for them."""
_HEADS = 8
_KV_HEADS = 2
_TOKENS = 1024
_BLOCK = 16
_CPU = torch.device("cpu")


def train_drafter(head_dim: int, dtype: torch.dtype) -> None:
    anchors = np.arange(8, _TOKENS, 32)
    spans = block_spans(anchors, np.zeros_like(anchors), _TOKENS, _BLOCK, None, False)
    queries = spans.shape[-1]
    keys = _TOKENS + queries
    sizes = (queries, _HEADS), (keys, _KV_HEADS), (keys, _KV_HEADS)
    inputs = [torch.empty(*size, head_dim, dtype=dtype, requires_grad=True) for size in sizes]
    if span_attention.is_tuned(head_dim, dtype):
        span_mask = span_attention.make_span_mask(spans, keys, head_dim, _CPU)
        output = span_attention.attend_spans(inputs[0], inputs[1], inputs[2], span_mask)
    else:
        mask = attention.make_mask(spans, keys, _CPU, sparse=True)
        output = with_inductor(attention.attend)(
            *(part.detach().transpose(0, 1)[None].requires_grad_() for part in inputs), mask
        )
    output.backward(torch.empty_like(output))


@torch.no_grad()
def run_target(head_dim: int, dtype: torch.dtype) -> None:
    """With a soft cap and sinks, and a row that fills no whole number of tiles."""
    tokens = _TOKENS - 24
    query, key, value = (
        torch.empty(1, heads, tokens, head_dim, dtype=dtype) for heads in (_HEADS, _KV_HEADS, _KV_HEADS)
    )
    mask = causal_mask(np.arange(tokens), None, _CPU, sparse=True)
    with_inductor(attention.attend)(query, key, value, mask, None, 30.0, torch.empty(_HEADS))
    if is_tuned(query):
        attention.attend_causally(query, key, value, torch.empty(tokens, dtype=torch.int32))


@tensors_on_gpu()
def decode(head_dim: int, dtype: torch.dtype, cache_dtype: torch.dtype) -> None:
    """A step of one token, and a prefill, whose tiles have more rows."""
    cache = torch.empty(_KV_HEADS, _TOKENS, head_dim, dtype=cache_dtype)
    scales = torch.empty(2, _KV_HEADS) if cache_dtype == fp8.E4M3 else None
    for tokens in (1, _TOKENS):
        batch = _one_sequence(tokens)
        query = torch.empty(tokens, _HEADS, head_dim, dtype=dtype)
        key = query[:, :_KV_HEADS]
        paged.write_cache(key, key, cache, cache, batch.cache_indices, scales)
        paged.paged_attention(query, cache, cache, batch, paged.AttentionOptions(1.0), scales)


@tensors_on_gpu()
def decode_recurrent(head_dim: int, dtype: torch.dtype) -> None:
    channels = (2 * _KV_HEADS + _HEADS) * head_dim
    inputs = delta.DeltaInput(
        qkv=torch.empty(_BLOCK, channels, dtype=dtype),
        log_decay=torch.empty(_BLOCK, _HEADS),
        beta=torch.empty(_BLOCK, _HEADS, dtype=dtype),
        conv_weight=torch.empty(channels, 4, dtype=dtype),
    )
    states = delta.DeltaStates(torch.empty(1, 3, channels, dtype=dtype), torch.empty(1, _HEADS, head_dim, head_dim))
    slots = torch.zeros(1, dtype=torch.int64)
    delta.gated_delta(inputs, states, _one_sequence(_BLOCK), slots, commit=slots)


@tensors_on_gpu()
def run_small_kernels(dtype: torch.dtype) -> None:
    logits = torch.zeros(2, 151_936, dtype=dtype)
    lse, _ = softmax.summarise(logits)
    softmax.scaled_softmax(logits, lse, lse, dtype)
    softmax.top_ids(logits, 16)
    softmax.top_p_threshold(logits.float(), 0.9)
    gate_up = torch.empty(256, 512, dtype=dtype)
    swiglu_pass(gate_up, gate_up[:, :256], None)
    output = torch.empty(_BLOCK, _HEADS, 256, dtype=dtype)
    merge_triton.merge(output, lse, output, lse)


@tensors_on_gpu()
def run_in_fp8() -> None:
    matrix = torch.zeros(256, 512, dtype=torch.bfloat16)
    scale = torch.ones(())
    fp8.both_layouts(matrix, fp8.E4M3)
    fp8.both_layouts(matrix, fp8.E5M2)
    swiglu_pass(matrix, None, scale)
    swiglu_pass(matrix, matrix[:, :256], scale)
    softmax.scaled_softmax(matrix, torch.empty(256), torch.empty(256), fp8.E4M3)
    weights, weight_scale = fp8.quantise(torch.zeros(4, 512, 1024), per_row=True)
    for tokens in (1, _TOKENS):
        x, x_scale = fp8.quantise(torch.zeros(tokens, 1024), per_row=True)
        grouped_product(x, x_scale, weights, weight_scale, torch.arange(2 * tokens), torch.empty(4, dtype=torch.int32))


def _one_sequence(tokens: int) -> paged.BatchMetadata:
    page_table = torch.arange(_TOKENS // paged.PAGE)[None]
    return paged.BatchMetadata.uniform(page_table, torch.tensor([_TOKENS - tokens]), tokens)


def cases() -> Iterator[tuple[str, Callable[[], None]]]:
    """All that the preflight admits on the current GPU, by name."""
    for precision, dtype in _DTYPES.items():
        widest = widest_head(dtype, shared_memory_bytes())
        head_dims = [size for size in (64, 128, 256, 512, 1024) if size <= widest]
        for head_dim in sorted([*head_dims, *_PADDED_HEAD_DIMS]):
            yield f"drafter {precision} {head_dim}", partial(train_drafter, head_dim, dtype)
            yield f"target {precision} {head_dim}", partial(run_target, head_dim, dtype)
        for head_dim in head_dims:
            yield f"decoding {precision} {head_dim}", partial(decode, head_dim, dtype, dtype)
            if has_fp8(CUDA) and dtype == torch.bfloat16:
                yield f"decoding fp8 {head_dim}", partial(decode, head_dim, dtype, fp8.E4M3)
        for head_dim in (64, 128, 256):
            yield f"recurrent {precision} {head_dim}", partial(decode_recurrent, head_dim, dtype)
        yield f"others {precision}", partial(run_small_kernels, dtype)
    if has_fp8(CUDA):
        yield "others fp8", run_in_fp8


def fits(kernel: Kernel, chip: Chip) -> bool:
    return kernel.shared_bytes <= chip.shared_bytes and kernel.tensor_memory_columns <= _TENSOR_MEMORY_COLUMNS


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for cases, as in 'l40s .* bf16 256'")
    only = parser.parse_args(arguments).only
    verdicts = []
    for gpu, chip in CHIPS.items():
        with pretend(chip) as kernels:
            for name, launch in cases():
                if not re.search(only, f"{gpu} {name}"):
                    continue
                kernels.clear()
                launch()
                assert kernels, f"{name} compiled nothing"
                verdicts.append(all(fits(kernel, chip) for kernel in kernels))
                sizes = ", ".join(f"{kernel.name} {kernel.shared_bytes:,}" for kernel in dict.fromkeys(kernels))
                print(f"{'fits' if verdicts[-1] else 'TOO LARGE':9} {gpu} {name}: {sizes}", flush=True)
    if not verdicts:
        parser.error(f"no case matches '{only}'")
    print(f"{sum(verdicts)} of {len(verdicts)} cases fit.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
