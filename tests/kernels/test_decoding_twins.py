"""The GPU kernels of decoding equal their plain twins."""

import pytest
import torch

from ds_dflash.kernels import delta, paged, softmax
from ds_dflash.kernels.paged import PAGE, AttentionOptions, BatchMetadata

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
BATCHES = {
    "one token each": ([1] * 40, [1, 16, 17, 700, *range(30, 66)]),
    "one sequence": ([1], [1500]),
    "blocks": ([16, 16], [16, 333]),
    "prompts": ([150, 1, 33], [150, 64, 90]),
}


def scattered(counts, ends):
    torch.manual_seed(0)
    counts, ends, pages = torch.tensor(counts), torch.tensor(ends), -(-max(ends) // PAGE)
    table = torch.randperm(len(ends) * pages).view(len(ends), pages)
    everywhere = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
    spans = [torch.arange(end - count, end) for count, end in zip(counts, ends, strict=True)]
    indices = torch.cat([row[span] for row, span in zip(everywhere, spans, strict=True)])
    tensors = table, torch.cat([counts[:1] * 0, counts.cumsum(0)]), ends, torch.cat(spans), indices
    unwritten = everywhere[torch.arange(pages * PAGE) >= ends[:, None]]
    return BatchMetadata(*(tensor.to(DEVICE) for tensor in tensors), int(counts.max())), unwritten


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("dtype", "heads", "sizes", "options"),
    [
        (torch.bfloat16, (8, 2), (128, 128), {}),
        (torch.bfloat16, (6, 1), (256, 256), {"window": 70, "causal": False}),
        (torch.float32, (3, 3), (24, 12), {"window": 9, "softcap": 0.7, "sinks": True}),
    ],
    ids=["plain", "wide, both ways", "odd, capped, sinks"],
)
def test_paged_attention(batch, dtype, heads, sizes, options):
    metadata, unwritten = scattered(*BATCHES[batch])

    def random(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    keys, values = (random(heads[1], metadata.page_table.numel() * PAGE, size) for size in sizes)
    keys[:, unwritten] = values[:, unwritten] = torch.nan
    query, key = random(sum(heads), len(metadata.cache_indices), sizes[0]).transpose(0, 1).split(heads, 1)
    value = random(len(query), heads[1], sizes[1])
    paged.write_cache(key, value, keys, values, metadata.cache_indices)
    assert keys[:, metadata.cache_indices].equal(key.transpose(0, 1))
    assert values[:, metadata.cache_indices].equal(value.transpose(0, 1))
    scoring = AttentionOptions(
        sizes[0] ** -0.5, **options | ({"sinks": random(heads[0])} if "sinks" in options else {})
    )
    expected = paged.plain_paged_attention(query.float(), keys.float(), values.float(), metadata, scoring)
    found = paged.paged_attention(query, keys, values, metadata, scoring)
    torch.testing.assert_close(found.float(), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("heads", "sizes", "options"),
    [
        ((8, 2), (128, 128), {}),
        ((2, 2), (64, 64), {"window": 70, "causal": False}),
        ((6, 1), (256, 256), {}),
        ((3, 3), (24, 12), {"window": 9, "softcap": 0.7, "sinks": True}),
    ],
    ids=["plain", "narrow, both ways", "wide", "odd, capped, sinks"],
)
def test_paged_attention_over_an_fp8_cache(batch, heads, sizes, options):
    metadata, unwritten = scattered(*BATCHES[batch])
    scales = torch.rand(2, heads[1], device=DEVICE) / 10 + 0.01
    written = []
    for size in sizes:
        values = torch.randn(heads[1], metadata.page_table.numel() * PAGE, size, device=DEVICE).bfloat16()
        values[:, unwritten] = torch.nan
        written.append(values)
    # This one saturates.
    written[0][0, metadata.cache_indices[0], 0] = 1000
    expected_caches = [paged.to_fp8(values, scale) for values, scale in zip(written, scales, strict=True)]
    caches = [torch.empty_like(cache) for cache in expected_caches]
    everywhere = torch.arange(caches[0].shape[1], device=DEVICE)
    paged.write_cache(*(values.transpose(0, 1) for values in written), *caches, everywhere, scales)
    for found, expected in zip(caches, expected_caches, strict=True):
        # A GPU's division may round a tie the other way.
        torch.testing.assert_close(found.float(), expected.float(), rtol=0.13, atol=0.002, equal_nan=True)

    query = torch.randn(len(metadata.cache_indices), heads[0], sizes[0], device=DEVICE).bfloat16()
    sinks = {"sinks": torch.randn(heads[0], device=DEVICE)} if "sinks" in options else {}
    scoring = AttentionOptions(sizes[0] ** -0.5, **options | sinks)
    expected = paged.plain_paged_attention(query.float(), *caches, metadata, scoring, scales)
    found = paged.paged_attention(query, *caches, metadata, scoring, scales)
    torch.testing.assert_close(found.float(), expected, atol=2e-2, rtol=0)


@pytest.mark.parametrize("commit", [None, [9, 1, 2, 1], [3, 1, 1, 1]], ids=["none", "all", "some"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 8), (torch.bfloat16, 128)])
def test_the_delta_rule(dtype, size, commit):
    metadata, _ = scattered([9, 1, 2, 1], [20, 1, 2, 5])
    channels, slots = (2 * 2 + 4) * size, torch.tensor([3, 1, 4, 2], device=DEVICE)
    with torch.device(DEVICE):
        qkv, conv_weight = torch.randn(13, 2 * channels).to(dtype)[:, :channels], torch.randn(channels, 4).to(dtype)
        inputs = delta.DeltaInput(qkv, -torch.rand(13, 4), torch.rand(13, 4).to(dtype), conv_weight)
        states = delta.DeltaStates(torch.randn(5, 3, channels).to(dtype), torch.randn(5, 4, size, size))
        twin, counts = delta.DeltaStates(*map(torch.clone, states)), commit and torch.tensor(commit)
    found, expected = (
        delta.gated_delta(inputs, states, metadata, slots, counts),
        delta.plain_gated_delta(inputs, twin, metadata, slots, counts),
    )
    written = expected.flatten(1).any(1)
    assert written.sum() == sum(commit or [13])
    torch.testing.assert_close((found[written], states), (expected[written], twin), atol=TOLERANCE[dtype], rtol=0.02)


@pytest.mark.parametrize("share", [1e-6, 0.5, 0.95])
@pytest.mark.parametrize("columns", [20, 151_936])
def test_the_top_p_threshold(columns, share):
    probabilities = (4 * torch.randn(5, columns, generator=torch.Generator().manual_seed(0))).softmax(-1)
    found = softmax.top_p_threshold(probabilities.to(DEVICE), share).cpu()
    torch.testing.assert_close(found, softmax.top_p_threshold(probabilities, share), atol=0, rtol=1e-2)
    assert (probabilities == found).any(1).all()
