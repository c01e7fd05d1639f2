"""Each fast kernel against its plain twin."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ds_dflash.data.rows.row import draw_anchors
from ds_dflash.drafter.batch import block_spans
from ds_dflash.kernels import fp8, span_attention
from ds_dflash.kernels.attention import TILE, attend, attend_causally, classify_tiles, make_mask
from ds_dflash.kernels.experts import grouped_product
from ds_dflash.kernels.softmax import scaled_softmax, summarise, top_ids
from ds_dflash.kernels.swiglu import mlp_in_fp8, swiglu, swiglu_pass
from ds_dflash.target.packing import causal_mask, row_mask
from tests.drafters import CPU, Case, random_row, relative_error, small_shape

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_blocks(seed):
    rng = np.random.default_rng(seed)
    length, size = int(rng.integers(20, 900)), int(rng.integers(2, 20))
    row = random_row(rng, length)
    anchors, _ = draw_anchors(row, int(rng.integers(1, 40)), rng)
    anchors = np.pad(anchors, (0, rng.integers(0, 3)))
    window = int(rng.integers(size, 400)) if seed % 2 else None
    spans = block_spans(anchors, anchors - row.positions[anchors], length, size, window, causal=seed % 3 == 0)
    return row, anchors, size, window, spans, length + len(anchors) * size


@pytest.mark.parametrize("seed", range(24))
def test_the_mask_is_the_one_that_the_format_describes(seed):
    row, anchors, size, window, spans, keys = random_blocks(seed)
    conversation, index = np.cumsum(row.positions == 0), np.arange(len(row.tokens))
    expected = np.zeros((len(anchors) * size, keys), bool)
    for query in range(len(expected)):
        block, slot = divmod(query, size)
        anchor, own = anchors[block], len(index) + block * size
        near = anchor + slot - index < (window or keys)
        expected[query, : len(index)] = (index < anchor) & (conversation == conversation[anchor]) & near
        expected[query, own : own + (slot + 1 if seed % 3 == 0 else size)] = True
    assert np.array_equal(make_mask(spans, keys, CPU, sparse=False).numpy(), expected)


@pytest.mark.parametrize("seed", range(24))
def test_the_block_mask_lists_every_tile_that_matters(seed):
    *_, spans, keys = random_blocks(seed)
    dense = make_mask(spans, keys, CPU, sparse=False)
    sparse = make_mask(spans, keys, CPU, sparse=True)
    queries, columns = torch.arange(len(dense))[:, None], torch.arange(keys)
    assert torch.equal(sparse.mask_mod(0, 0, queries, columns), dense)

    def tiles(counts, indices):
        found = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for line, count in enumerate(counts[0, 0]):
            found[line, indices[0, 0, line, :count]] = True
        return found

    partial, full = (
        tiles(sparse.kv_num_blocks, sparse.kv_indices),
        tiles(sparse.full_kv_num_blocks, sparse.full_kv_indices),
    )
    assert torch.equal(tiles(sparse.q_num_blocks, sparse.q_indices), partial.T)
    assert torch.equal(tiles(sparse.full_q_num_blocks, sparse.full_q_indices), full.T)
    assert not (partial & full).any()
    cell = queries // TILE, columns // TILE
    assert torch.equal(full[cell] | (partial[cell] & dense), dense)


def test_tiles_follow_the_conversations_and_not_the_rows_length():
    def tiles_per_query_tile(conversations):
        anchors = np.arange(4, 2048 * conversations, 8)
        spans = block_spans(anchors, anchors // 2048 * 2048, 2048 * conversations, 16, None, False)
        partial, full = classify_tiles(spans, 2048 * conversations + 16 * len(anchors))
        return partial.sum(1).mean(), full.sum(1).mean()

    assert tiles_per_query_tile(20) == tiles_per_query_tile(2) == (2, 7.5)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "softcap-sinks"])
def test_attention_kernels_agree_at_odd_sizes(device, extras):
    torch.manual_seed(0)
    torch.compiler.reset()
    on_gpu, device = device == "cuda", torch.device(device)
    spans = block_spans(np.array([0, 11, 36]), np.array([0, 0, 20]), 37, 10, None, False)
    # flex_attention has a backward pass only on a GPU.
    inputs = [torch.randn(1, *size, 16, device=device, requires_grad=on_gpu) for size in ((4, 30), (2, 67), (2, 67))]
    options = {"softcap": 1.5, "sinks": torch.randn(4, device=device)} if extras else {}
    fast = (torch.compile(attend, fullgraph=True) if on_gpu else attend)(
        *inputs, make_mask(spans, 67, device, True), **options
    )
    plain = attend(*inputs, make_mask(spans, 67, device, False), **options)
    assert relative_error(fast, plain) < 1e-3
    if on_gpu:
        upstream = torch.randn_like(plain)
        for found, expected in zip(*(torch.autograd.grad(out, inputs, upstream) for out in (fast, plain)), strict=True):
            assert relative_error(found, expected) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_attention_agrees_with_the_tiles_tuned_for_wide_heads_in_bf16(seed):
    torch.manual_seed(seed)
    torch.compiler.reset()
    *_, spans, keys = random_blocks(seed)
    device, sizes = torch.device("cuda"), ((8, spans.shape[-1]), (2, keys), (2, keys))
    inputs = [torch.randn(1, *size, 128, device=device, dtype=torch.bfloat16, requires_grad=True) for size in sizes]
    fast = torch.compile(attend, fullgraph=True)(*inputs, make_mask(spans, keys, device, True))
    plain = attend(*(part.double() for part in inputs), make_mask(spans, keys, device, False))
    assert relative_error(fast, plain) < 0.01
    upstream = torch.randn_like(fast)
    gradients = (torch.autograd.grad(out, inputs, upstream.to(out.dtype)) for out in (fast, plain))
    for found, expected in zip(*gradients, strict=True):
        assert relative_error(found, expected) < 0.02


@pytest.mark.parametrize("seed", range(24))
def test_each_tile_of_keys_meets_all_who_see_it_and_skips_the_mask_only_where_all_do(seed):
    *_, spans, keys = random_blocks(seed)
    tiling = span_attention.TILINGS[128].key_gradients
    mask = span_attention.make_span_mask(spans, keys, 128, CPU)
    dense, covered = make_mask(mask.spans.numpy(), keys, CPU, sparse=False), []
    assert torch.equal(dense[: spans.shape[-1]], make_mask(spans, keys, CPU, sparse=False))
    for span, first, end, begin, full_begin, full_end, finish in mask.key_tiles.tolist():
        tiles = dense[:, first:end].reshape(len(dense) // tiling.queries, -1)
        assert span == (first >= keys - spans.shape[-1])
        assert begin <= full_begin <= full_end <= finish
        assert tiles[full_begin:full_end].all()
        assert tiles[begin:finish].sum() == tiles.sum()
        covered += range(first, end)
    assert sorted(covered) == list(range(keys))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(8))
def test_the_drafters_kernel_equals_dense_attention_and_repeats_exactly(seed):
    torch.manual_seed(seed)
    *_, spans, keys = random_blocks(seed)
    device, width = torch.device("cuda"), (64, 128)[seed // 4]
    sizes = (spans.shape[-1], 6), (keys, 2), (keys, 2)
    mask = span_attention.make_span_mask(spans, keys, width, device)
    inputs = [torch.randn(*size, width, device=device, dtype=torch.bfloat16, requires_grad=True) for size in sizes]
    fast, again = (span_attention.attend_spans(*inputs, mask) for _ in range(2))
    plain = attend(*(part.double().transpose(0, 1)[None] for part in inputs), make_mask(spans, keys, device, False))
    plain, upstream = plain[0].flatten(1), torch.randn_like(fast)
    results = ((out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))) for out in (fast, again, plain))
    for found, repeated, expected in zip(*results, strict=True):
        assert relative_error(found, expected) < 0.01
        assert torch.equal(found, repeated)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "each", "experts"), [(1, 2, 5), (37, 1, 12), (700, 3, 5)])
def test_the_experts_product_takes_each_rows_own_weights(device, rows, each, experts):
    torch.manual_seed(0)
    # The second expert is never chosen.
    chosen = torch.tensor([0, *range(2, experts)], device=device)[torch.randint(experts - 1, (rows * each,))]
    x, x_scale = fp8.quantise(torch.randn(rows, 176, device=device), per_row=True)
    weights, scale = fp8.quantise(torch.randn(experts, 144, 176, device=device), per_row=True)
    ends = chosen.bincount(minlength=experts).cumsum(0).int()
    found = grouped_product(x, x_scale, weights, scale, chosen.argsort(), ends)
    expected = (weights.double() * scale)[chosen] @ (x.double() * x_scale).repeat_interleave(each, 0)[..., None]
    assert ((found - expected[..., 0]).norm(dim=1) / expected.norm(dim=(1, 2))).max() < 0.01


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(6))
def test_the_causal_kernel_equals_dense_attention(seed):
    torch.manual_seed(seed)
    rng, device = np.random.default_rng(seed), torch.device("cuda")
    lengths = rng.permutation([1, 64, *rng.integers(1, 500, 4)])
    positions = np.concatenate([np.arange(length) for length in lengths])
    window, scale = (None, 3, 200)[seed % 3], (None, 0.2)[seed % 2]
    inputs = [torch.randn(1, heads, len(positions), 128, device=device).bfloat16() for heads in (6, 2, 2)]
    fast = attend_causally(*inputs, row_mask(positions, window, device, True).first, scale)
    plain = attend(*(part.double() for part in inputs), causal_mask(positions, window, device, False), scale)
    assert ((fast - plain).norm(dim=-1) / plain.norm(dim=-1)).max() < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("columns", [97, 4096, 151936])
def test_passes_over_logits(device, columns):
    torch.manual_seed(0)
    logits = (4 * torch.randn(19, columns, device=device)).bfloat16()
    logits[0, [5, 60]] = logits[1, [columns // 3, columns - 1]] = logits[2, -1] = 50
    exact, factor = logits.double(), torch.randn(19, device=device)
    lse, best = summarise(logits)
    assert (lse - exact.logsumexp(-1)).abs().max() < 1e-5
    assert torch.equal(best, exact.argmax(-1))
    assert torch.equal(logits.gather(1, top_ids(logits, 16)), logits.topk(16).values)
    for dtype, tolerance in ((torch.bfloat16, 0.004), (fp8.E4M3, 0.06)):
        found = scaled_softmax(logits.clone(), lse, 100 * factor, dtype).float()
        assert relative_error(found, 100 * factor[:, None] * exact.softmax(-1)) < tolerance


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_products_are_within_their_rounding(device):
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 96, device=device, dtype=torch.bfloat16)
    x = torch.randn(37, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    with torch.no_grad():
        uneven = x * torch.logspace(-2, 3, 37, device=device).bfloat16()[:, None]
        errors = (fp8.FrozenLinear(linear)(uneven) - linear(uneven)).norm(dim=1) / linear(uneven).norm(dim=1)
    assert 0 < errors.max() < 0.06

    fast = fp8.trained_linear(x, linear.weight, fp8.both_layouts(linear.weight.detach()))
    plain = F.linear(x, linear.weight)
    assert 0 < relative_error(fast, plain) < 0.06
    upstream = 1e-6 * torch.randn_like(plain)
    for found, expected in zip(
        *(torch.autograd.grad(out, (x, linear.weight), upstream) for out in (fast, plain)), strict=True
    ):
        assert 0 < relative_error(found, expected) < 0.08


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(37, 50), (48, 160), (1024, 4096)])
def test_the_two_layouts_of_a_cast_hold_the_same_bytes(device, size):
    torch.manual_seed(0)
    values = torch.randn(size, device=device).bfloat16()
    for dtype in (fp8.E4M3, fp8.E5M2):
        cast, transposed, scale = fp8.both_layouts(values, dtype)
        assert relative_error(cast.float(), fp8.quantise(values, dtype)[0].float()) < 0.01
        assert torch.equal(cast.view(torch.uint8).T, transposed.view(torch.uint8))
    for upstream in (None, torch.randn_like(values[:, : size[1] // 2])):
        cast, transposed = swiglu_pass(values, upstream, torch.full_like(scale, 0.1))
        assert torch.equal(cast.view(torch.uint8).T, transposed.view(torch.uint8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [37, 256])
def test_the_gated_mlp_is_the_plain_one_within_rounding(device, rows):
    torch.manual_seed(0)
    sizes = (rows, 64), (2 * 80, 64), (64, 80)
    x, first, second = inputs = [(torch.randn(size, device=device) / 2).bfloat16().requires_grad_() for size in sizes]
    gate, up = F.linear(x.double(), first.double()).chunk(2, 1)
    plain = F.linear(F.silu(gate) * up, second.double())
    casts = [fp8.both_layouts(weight.detach()) for weight in (first, second)]
    upstream = torch.randn_like(x) * torch.logspace(-9, -6, rows, device=device).bfloat16()[:, None]
    expected = plain, *torch.autograd.grad(plain, inputs, upstream.double())
    for fast, tolerance in ((F.linear(swiglu(F.linear(x, first)), second), 0.01), (mlp_in_fp8(*inputs, casts), 0.12)):
        found = fast, *torch.autograd.grad(fast, inputs, upstream)
        assert max(map(relative_error, found, expected)) < tolerance
        # A row whose gradient is a thousandth of another's keeps its precision.
        assert relative_error(found[1][0], expected[1][0]) < 2 * tolerance


@pytest.mark.parametrize("bias", [False, True])
def test_an_fp8_drafter_trains_in_fp8_and_evaluates_as_served(bias):
    shape = small_shape(attention_bias=bias)
    plain, case = (Case(shape, dtype=torch.bfloat16, fp8=use_fp8) for use_fp8 in (False, True))
    case.drafter.cast_to_fp8()
    assert 0.01 < relative_error(case.fast()[1], plain.fast()[1]) < 0.3
    with torch.no_grad():
        losses = [each.objective.eval()(each.features, None, each.batch()).loss for each in (plain, case)]
    assert losses[0] == losses[1]
