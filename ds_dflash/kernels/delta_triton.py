"""The GPU kernels behind ``ds_dflash.kernels.delta``.

They run Gated DeltaNet: a causal convolution, then the delta rule. A state is read once, and stays
in registers from token to token.

``slots`` holds each sequence's batch slot, where its states are. ``commit`` holds how many of its
tokens go into those states; if it is None, all tokens are computed and no state is stored.
"""

import triton
import triton.language as tl
from torch import Tensor

from ds_dflash.kernels.delta import DeltaInput, DeltaStates
from ds_dflash.kernels.paged import BatchMetadata

_CHANNELS_PER_PROGRAM = 256
_VALUES_PER_PROGRAM = 32


@triton.jit
def _load_sequence(
    query_starts: tl.tensor, seq_lens: tl.tensor, slots: tl.tensor, commit: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return this program's first token, its token count, its slot, and whether it has a state.

    A sequence has a state if it had tokens in an earlier forward pass.
    """
    sequence = tl.program_id(1)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    has_state = tl.load(seq_lens + sequence) > count
    if commit is not None:
        count = tl.load(commit + sequence)
    return start, count, tl.load(slots + sequence), has_state


@triton.jit
def _convolve(
    qkv: tl.tensor,
    conv_weight: tl.tensor,
    conv_states: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    slots: tl.tensor,
    commit: tl.tensor,
    qkv_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply the convolution and SiLU to ``BLOCK`` channels of one sequence."""
    start, count, slot, has_state = _load_sequence(query_starts, seq_lens, slots, commit)
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    offset = tl.arange(0, PADDED_WIDTH)[:, None]
    in_bounds = (channel < CHANNELS) & (offset < WIDTH)
    weights = tl.load(conv_weight + channel * WIDTH + offset, in_bounds, 0.0).to(tl.float32)
    state_ptr = conv_states + slot * (WIDTH - 1) * CHANNELS + channel
    # The extra iteration gathers the inputs that the next forward pass will need.
    for token in range(count + 1):
        source = token + offset - (WIDTH - 1)  # negative for the tokens of earlier passes
        input_ptr = qkv + (start + source) * qkv_stride + channel
        current = tl.load(input_ptr, in_bounds & (source >= 0) & (source < count), 0.0)
        earlier_ptr = state_ptr + (token + offset) * CHANNELS
        inputs = current + tl.load(earlier_ptr, in_bounds & (source < 0) & has_state, 0.0)
        if token < count:
            total = tl.sum(inputs.to(tl.float32) * weights, 0, keep_dims=True)
            output_ptr = output + (start + token) * CHANNELS + channel
            tl.store(output_ptr, total * tl.sigmoid(total), channel < CHANNELS)
        elif commit is not None:
            tl.debug_barrier()
            tl.store(state_ptr + offset * CHANNELS, inputs, in_bounds & (offset < WIDTH - 1))


@triton.jit
def _delta_rule(
    convolved: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    states: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    slots: tl.tensor,
    commit: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run the delta rule for ``BLOCK`` values of one head of one sequence."""
    start, count, slot, has_state = _load_sequence(query_starts, seq_lens, slots, commit)
    head = tl.program_id(0) * BLOCK // VALUE_DIM
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.arange(0, KEY_DIM)
    state_ptr = states + (slot * HEADS * VALUE_DIM + row)[:, None] * KEY_DIM + column[None, :]
    state = tl.load(state_ptr, has_state, 0.0)
    for token in range(start, start + count):
        qkv = convolved + token * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        key_head = head // (HEADS // KEY_HEADS)
        query = tl.load(qkv + key_head * KEY_DIM + column).to(tl.float32)
        key = tl.load(qkv + (KEY_HEADS + key_head) * KEY_DIM + column).to(tl.float32)
        value = tl.load(qkv + 2 * KEY_HEADS * KEY_DIM + row).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        state *= tl.exp(tl.load(log_decays + token * HEADS + head))
        error = value - tl.sum(state * key[None, :], 1)
        delta = error * tl.load(betas + token * HEADS + head).to(tl.float32)
        state += delta[:, None] * key[None, :]
        tl.store(output + token * HEADS * VALUE_DIM + row, tl.sum(state * query[None, :], 1))
    if commit is not None:
        tl.store(state_ptr, state)


def gated_delta(
    inputs: DeltaInput,
    states: DeltaStates,
    batch: BatchMetadata,
    slots: Tensor,
    commit: Tensor | None,
) -> Tensor:
    qkv = inputs.qkv
    assert qkv.stride(1) == 1
    channels, width = inputs.conv_weight.shape
    _, heads, value_dim, key_dim = states.recurrent.shape
    convolved = qkv.new_empty(qkv.shape)
    output = qkv.new_empty(len(qkv), heads, value_dim)
    _convolve[triton.cdiv(channels, _CHANNELS_PER_PROGRAM), len(slots)](
        qkv,
        inputs.conv_weight.contiguous(),
        states.conv,
        convolved,
        batch.query_starts,
        batch.seq_lens,
        slots,
        commit,
        qkv.stride(0),
        CHANNELS=channels,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        BLOCK=_CHANNELS_PER_PROGRAM,
        num_warps=1,
    )
    block = min(_VALUES_PER_PROGRAM, value_dim)
    _delta_rule[heads * value_dim // block, len(slots)](
        convolved,
        inputs.log_decay.contiguous(),
        inputs.beta.contiguous(),
        states.recurrent,
        output,
        batch.query_starts,
        batch.seq_lens,
        slots,
        commit,
        KEY_HEADS=(channels - heads * value_dim) // (2 * key_dim),
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK=block,
        num_warps=2,
    )
    return output
