"""The GPU kernels behind ``ds_dflash.kernels.delta``. A state is read once, and stays in registers between tokens."""

import triton
import triton.language as tl
from torch import Tensor

from ds_dflash.kernels.delta import DeltaInput, DeltaStates
from ds_dflash.kernels.paged import Packing

_CHANNELS, _VALUES = 256, 32


@triton.jit
def _span(
    starts: tl.tensor, ends: tl.tensor, seats: tl.tensor, kept: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This program's sequence: its first token, how many it goes over, its seat, and whether it has a past."""
    sequence = tl.program_id(1)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    has_past = tl.load(ends + sequence) > count
    if kept is not None:
        count = tl.load(kept + sequence)
    return start, count, tl.load(seats + sequence), has_past


@triton.jit
def _convolve(
    mixed: tl.tensor,
    kernel: tl.tensor,
    recent: tl.tensor,
    output: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    seats: tl.tensor,
    kept: tl.tensor,
    mixed_token: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, count, seat, has_past = _span(starts, ends, seats, kept)
    channel, lag = (
        tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :],
        tl.arange(0, PADDED)[:, None],
    )
    real = (channel < CHANNELS) & (lag < WIDTH)
    weights = tl.load(kernel + channel * WIDTH + lag, real, 0.0).to(tl.float32)
    own = recent + seat * (WIDTH - 1) * CHANNELS + channel
    # One more turn gathers the inputs that the next pass will need.
    for token in range(count + 1):
        at = token + lag - (WIDTH - 1)
        new = tl.load(
            mixed + (start + at) * mixed_token + channel, real & (at >= 0) & (at < count), 0.0
        )
        inputs = new + tl.load(own + (token + lag) * CHANNELS, real & (at < 0) & has_past, 0.0)
        if token < count:
            total = tl.sum(inputs.to(tl.float32) * weights, 0, keep_dims=True)
            tl.store(
                output + (start + token) * CHANNELS + channel,
                total * tl.sigmoid(total),
                channel < CHANNELS,
            )
        elif kept is not None:
            tl.debug_barrier()
            tl.store(own + lag * CHANNELS, inputs, real & (lag < WIDTH - 1))


@triton.jit
def _delta_rule(
    convolved: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    memories: tl.tensor,
    output: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    seats: tl.tensor,
    kept: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, count, seat, has_past = _span(starts, ends, seats, kept)
    head = tl.program_id(0) * BLOCK // VALUE
    row, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, KEY)
    own = memories + (seat * HEADS * VALUE + row)[:, None] * KEY + column[None, :]
    memory = tl.load(own, has_past, 0.0)
    for token in range(start, start + count):
        inputs = convolved + token * (2 * KEY_HEADS * KEY + HEADS * VALUE)
        query = tl.load(inputs + head // (HEADS // KEY_HEADS) * KEY + column).to(tl.float32)
        key = tl.load(inputs + (KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY + column).to(
            tl.float32
        )
        value = tl.load(inputs + 2 * KEY_HEADS * KEY + row).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        memory *= tl.exp(tl.load(decays + token * HEADS + head))
        change = (value - tl.sum(memory * key[None, :], 1)) * tl.load(
            betas + token * HEADS + head
        ).to(tl.float32)
        memory += change[:, None] * key[None, :]
        tl.store(output + token * HEADS * VALUE + row, tl.sum(memory * query[None, :], 1))
    if kept is not None:
        tl.store(own, memory)


def recur(
    given: DeltaInput, states: DeltaStates, packing: Packing, seats: Tensor, kept: Tensor | None
) -> Tensor:
    mixed, (channels, width), (_, heads, value_size, key_size) = (
        given.mixed,
        given.kernel.shape,
        states.memory.shape,
    )
    assert mixed.stride(1) == 1
    convolved, output = mixed.new_empty(mixed.shape), mixed.new_empty(len(mixed), heads, value_size)
    spans, block = (packing.starts, packing.ends, seats, kept), min(_VALUES, value_size)
    _convolve[triton.cdiv(channels, _CHANNELS), len(seats)](
        *(mixed, given.kernel.contiguous(), states.recent, convolved, *spans, mixed.stride(0)),
        *(channels, width, triton.next_power_of_2(width), _CHANNELS),
        num_warps=1,
    )
    _delta_rule[heads * value_size // block, len(seats)](
        *(
            convolved,
            given.decay.contiguous(),
            given.beta.contiguous(),
            states.memory,
            output,
            *spans,
        ),
        *((channels - heads * value_size) // (2 * key_size), heads, key_size, value_size, block),
        num_warps=2,
    )
    return output
