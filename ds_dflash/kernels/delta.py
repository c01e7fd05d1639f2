"""The mixer of Qwen3.5's recurrent layers, a short convolution and the gated delta rule, on packed sequences."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.kernels.paged import Packing


class DeltaInput(NamedTuple):
    mixed: Tensor  # [tokens, channels]: queries, keys and values, before the convolution
    decay: Tensor  # [tokens, value heads], fp32: the log of what is kept of the state
    beta: Tensor  # [tokens, value heads]: how strongly the token is written
    kernel: Tensor  # [channels, width]


class DeltaStates(NamedTuple):
    """Those of a sequence that starts in the pass are not read."""

    recent: Tensor  # [seats, width - 1, channels]: the last inputs of the convolution
    memory: Tensor  # [seats, value heads, value size, key size], fp32


def recur(
    given: DeltaInput, states: DeltaStates, packing: Packing, seats: Tensor, kept: Tensor | None
) -> Tensor:
    """[tokens, value heads, value size]. ``seats`` [sequences] say whose states are whose.

    Without ``kept`` the states stay as they are. With it, they take in that many tokens of each sequence, and the rest
    get no output.
    """
    if given.mixed.is_cuda:
        from ds_dflash.kernels import delta_triton

        return delta_triton.recur(given, states, packing, seats, kept)
    return recur_plainly(given, states, packing, seats, kept)


def recur_plainly(
    given: DeltaInput, states: DeltaStates, packing: Packing, seats: Tensor, kept: Tensor | None
) -> Tensor:
    """The plain twin."""
    _, heads, value_size, key_size = states.memory.shape
    output, counts = (
        given.mixed.new_zeros(len(given.mixed), heads, value_size),
        packing.starts.diff(),
    )
    plan = torch.stack(
        [seats, packing.starts[:-1], counts if kept is None else kept, packing.ends == counts], 1
    )
    for seat, start, count, fresh in plan.tolist():
        recent, memory = (
            torch.zeros_like(state[seat]) if fresh else state[seat].clone() for state in states
        )
        inputs = torch.cat([recent, given.mixed[start : start + count]])
        convolved = (inputs.unfold(0, given.kernel.shape[1], 1).float() * given.kernel.float()).sum(
            -1
        )
        convolved = F.silu(convolved).to(inputs.dtype).float()
        both = convolved[:, : -heads * value_size].view(count, 2, -1, key_size)
        both = (both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
            heads // both.shape[2], 2
        )
        values = convolved[:, -heads * value_size :].view(count, heads, value_size, 1)
        for token, (query, key), value in zip(
            range(start, start + count), both[..., None], values, strict=True
        ):
            memory *= given.decay[token, :, None, None].exp()
            memory.baddbmm_((value - memory @ key) * given.beta[token, :, None, None], key.mT)
            output[token] = (memory @ query)[..., 0] * key_size**-0.5
        if kept is not None:
            states.recent[seat], states.memory[seat] = inputs[count:], memory
    return output
