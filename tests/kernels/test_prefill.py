"""Each way to attend from a sequence's newest tokens gives what attention over the whole sequence gives."""

import pytest
import torch

from ds_dflash.kernels import prefill
from ds_dflash.kernels.attention import attend
from ds_dflash.kernels.paged import AttentionOptions

CASES = {
    "plain": (torch.bfloat16, (8, 2), (128, 128), {}),
    "wide": (torch.bfloat16, (6, 1), (256, 256), {}),
    "latent": (torch.bfloat16, (2, 2), (192, 128), {}),
    "fp32": (torch.float32, (4, 2), (16, 16), {}),
    "window": (torch.bfloat16, (8, 2), (64, 64), {"window": 70}),
    "odd, capped, sinks": (torch.float32, (3, 3), (24, 12), {"window": 9, "softcap": 0.7, "sinks": True}),
}


def random_inputs(case, queries, count, device):
    """The cache has room for more keys, and NaN there."""
    torch.manual_seed(0)
    dtype, (heads, kv_heads), sizes, options = CASES[case]
    # Large queries, so that the output is no average near zero.
    query = 3 * torch.randn(queries, heads, sizes[0], device=device, dtype=dtype)
    keys, values = (torch.randn(kv_heads, count + 5, size, device=device, dtype=dtype) for size in sizes)
    keys[:, count:] = values[:, count:] = torch.nan
    if "sinks" in options:
        options = options | {"sinks": torch.randn(heads, device=device)}
    return query, keys, values, count, AttentionOptions(0.9 * sizes[0] ** -0.5, **options)


@pytest.mark.parametrize("function", [prefill.plain_prefill_attention, prefill.paged_prefill_attention])
@pytest.mark.parametrize(("queries", "count"), [(1, 1), (1, 40), (300, 333)])
@pytest.mark.parametrize("case", ["fp32", "odd, capped, sinks"])
def test_the_newest_tokens_see_what_they_see_in_the_whole_sequence(function, case, queries, count):
    inputs = random_inputs(case, queries, count, "cpu")
    query, keys, values, _, options = inputs
    mask = torch.ones(count, count, dtype=torch.bool).tril().triu(1 - options.window)[-queries:]
    tensors = query.transpose(0, 1)[None], keys[None, :, :count], values[None, :, :count]
    expected = attend(*tensors, mask, options.scale, options.softcap, options.sinks)[0]
    torch.testing.assert_close(function(*inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "count"), [(1, 1), (1, 900), (150, 150), (1024, 4096), (700, 8001), (512, 700)])
@pytest.mark.parametrize("case", CASES)
def test_the_gpu_kernels_equal_the_plain_twin(case, queries, count):
    query, keys, values, _, options = random_inputs(case, queries, count, "cuda")
    assert prefill.suits_flash(query, keys, values, options) == (case in ("plain", "wide"))
    expected = prefill.plain_prefill_attention(query.float(), keys.float(), values.float(), count, options)
    found = prefill.prefill_attention(query, keys, values, count, options)
    tolerance = 1e-4 if query.dtype == torch.float32 else 5e-2
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "latent"])
def test_deep_attention_neither_stores_scores_nor_waits_for_the_gpu(case):
    inputs = random_inputs(case, 4096, 131072, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        prefill.prefill_attention(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 4096 * 131072 / 4
