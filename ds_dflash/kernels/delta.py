"""Gated DeltaNet, the linear attention of Qwen3.5, for a batch of sequences packed end to end.

It is a short causal convolution followed by the gated delta rule. Each has a state that a sequence
carries from one forward pass to the next, in the sequence's batch slot.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.kernels.paged import BatchMetadata


class DeltaInput(NamedTuple):
    """What one layer has computed for the tokens of a forward pass."""

    qkv: Tensor  # [tokens, channels]: queries, keys and values, before the convolution
    log_decay: Tensor  # [tokens, value heads], fp32: the log of the share of the state that is kept
    beta: Tensor  # [tokens, value heads]: how strongly the token is written into the state
    conv_weight: Tensor  # [channels, conv width]


class DeltaStates(NamedTuple):
    """One layer's states. A new sequence starts from zeros, whatever its slot holds."""

    conv: Tensor  # [slots, conv width - 1, channels]: the last inputs of the convolution
    recurrent: Tensor  # [slots, value heads, value_dim, key_dim], fp32


def gated_delta(
    inputs: DeltaInput,
    states: DeltaStates,
    batch: BatchMetadata,
    slots: Tensor,  # [sequences]: where each one's states are
    commit: Tensor | None,  # [sequences]: how many of each one's tokens go into its states
) -> Tensor:
    """Return the layer's output, [tokens, value heads, value_dim].

    Without ``commit`` the states stay as they are. With it, each sequence's states advance over
    that many of its tokens, and its other tokens get no output.
    """
    if inputs.qkv.is_cuda:
        from ds_dflash.kernels import delta_triton

        return delta_triton.gated_delta(inputs, states, batch, slots, commit)
    return plain_gated_delta(inputs, states, batch, slots, commit)


def plain_gated_delta(
    inputs: DeltaInput,
    states: DeltaStates,
    batch: BatchMetadata,
    slots: Tensor,
    commit: Tensor | None,
) -> Tensor:
    """Compute ``gated_delta`` in plain PyTorch, one token at a time."""
    _, heads, value_dim, key_dim = states.recurrent.shape
    output = inputs.qkv.new_zeros(len(inputs.qkv), heads, value_dim)
    query_lens = batch.query_starts.diff()
    counts = query_lens if commit is None else commit
    sequences = torch.stack(
        [slots, batch.query_starts[:-1], counts, batch.seq_lens == query_lens], 1
    )
    for slot, start, count, is_new in sequences.tolist():
        conv_state = states.conv[slot].clone()
        state = states.recurrent[slot].clone()
        if is_new:
            conv_state.zero_()
            state.zero_()
        conv_inputs = torch.cat([conv_state, inputs.qkv[start : start + count]])
        convolved = _convolve(conv_inputs, inputs.conv_weight)

        query_key = convolved[:, : -heads * value_dim].view(count, 2, -1, key_dim)
        query_key = query_key * (query_key.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        query_key = query_key.repeat_interleave(heads // query_key.shape[2], 2)
        values = convolved[:, -heads * value_dim :].view(count, heads, value_dim, 1)
        tokens = range(start, start + count)
        for token, (query, key), value in zip(tokens, query_key[..., None], values, strict=True):
            state *= inputs.log_decay[token, :, None, None].exp()
            delta = (value - state @ key) * inputs.beta[token, :, None, None]
            state.baddbmm_(delta, key.mT)
            output[token] = (state @ query)[..., 0] * key_dim**-0.5
        if commit is not None:
            states.conv[slot] = conv_inputs[count:]
            states.recurrent[slot] = state
    return output


def _convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """Apply the convolution and SiLU. The result is fp32, rounded as the Triton kernel's is."""
    windows = inputs.unfold(0, weight.shape[1], 1)  # [tokens, channels, conv width]
    convolved = (windows.float() * weight.float()).sum(-1)
    return F.silu(convolved).to(inputs.dtype).float()
