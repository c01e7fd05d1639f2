"""One drafter layer: a pre-norm Qwen3 layer whose keys and values also cover the target's context."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.kernels import fp8
from ds_dflash.kernels.softmax import widen


class RMSNorm(nn.Module):
    """Rounds before it applies the weight, as the engines do."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Projection(nn.Module):
    """A linear layer without bias. Given an FP8 ``cast`` of its weight it trains in FP8, but evaluates as served."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=0.02))
        self.cast: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.cast is not None and self.training:
            return fp8.trained_linear(x, self.weight, self.cast)
        return F.linear(x, self.weight)


class BlockConv(nn.Module):
    """DFlash2's pair of causal convolutions inside a block, before and after a sublayer. Starts as the identity."""

    def __init__(self, hidden: int, taps: int, group: int, block_size: int) -> None:
        super().__init__()
        self.taps, self.group, self.block_size = taps, group, block_size
        base = torch.zeros(2, taps, hidden)
        base[:, 0] = 1
        self.base_kernel = nn.Parameter(base)
        self.kernel_projection = nn.Linear(hidden, 2 * taps * hidden // group, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the dynamic taps for ``leave``."""
        before, after = self.kernel_projection(x).chunk(2, -1)
        return self._convolve(x, before, 0), after

    def leave(self, x: Tensor, dynamic: Tensor) -> Tensor:
        """The sublayer's output."""
        return self._convolve(x, dynamic, 1)

    def _convolve(self, x: Tensor, dynamic: Tensor, side: int) -> Tensor:
        values = x.reshape(-1, self.block_size, x.shape[-1] // self.group, self.group)
        dynamic = dynamic.reshape(len(values), self.block_size, self.taps, -1, 1)
        base = self.base_kernel[side].view(self.taps, -1, self.group)
        output = (base[0] + dynamic[:, :, 0]) * values
        for tap in range(1, self.taps):
            earlier = F.pad(values, (0, 0, 0, 0, tap, 0))[:, : self.block_size]
            output = output + (base[tap] + dynamic[:, :, tap]) * earlier
        return output.reshape(x.shape)


def spread(distinct: Tensor, block_size: int) -> Tensor:
    """From one row for each anchor and a last one for the mask token, to a row for each slot of each block."""
    anchors, mask = distinct[:-1, None], distinct[None, -1:]
    return torch.cat([anchors, mask.expand(len(anchors), block_size - 1, -1)], 1).flatten(0, 1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Half-split RoPE on [rows, heads, head_dim], with cos and sin [rows, head_dim / 2]."""
    halves = x.unflatten(-1, (2, -1))
    signed = torch.stack([-sin, sin], 1)[:, None]
    return (halves * cos[:, None, None] + halves.flip(-2) * signed).flatten(-2).to(x.dtype)


class Layer(nn.Module):
    """Split around the attention kernel, so that the first and last layers can skip work without recompiling it."""

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        hidden, eps = shape.hidden_size, shape.rms_norm_eps
        self.head_dim, self.block_size = shape.head_dim, shape.block_size
        self.input_layernorm = RMSNorm(hidden, eps)
        self.q_proj = Projection(hidden, shape.num_heads * shape.head_dim)
        self.kv_proj = Projection(hidden, 2 * shape.num_kv_heads * shape.head_dim)
        self.q_norm = RMSNorm(shape.head_dim, eps)
        self.k_norm = RMSNorm(shape.head_dim, eps)
        self.o_proj = Projection(shape.num_heads * shape.head_dim, hidden)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.gate_up_proj = Projection(hidden, 2 * shape.intermediate_size)
        self.down_proj = Projection(shape.intermediate_size, hidden)
        self.attention_conv: BlockConv | None = None
        self.mlp_conv: BlockConv | None = None
        if shape.conv_kernel_size and shape.conv_group_size:
            sizes = hidden, shape.conv_kernel_size, shape.conv_group_size, shape.block_size
            self.attention_conv, self.mlp_conv = BlockConv(*sizes), BlockConv(*sizes)

    def project(
        self, x: Tensor, context: Tensor, cos: Tensor, sin: Tensor, distinct: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries for the slots; keys and values for the context, then the slots; and the taps for ``finish``.

        With ``distinct``, ``x`` is what ``spread`` takes, and the mask token is projected once for all its slots.
        """
        x, taps = self.input_layernorm(x), None
        if self.attention_conv is not None:
            x, taps = self.attention_conv.enter(x)
        length = len(context)
        query, both = self.q_proj(x), self.kv_proj(torch.cat([context, x]))
        if distinct:
            query = spread(query, self.block_size)
            both = torch.cat([both[:length], spread(both[length:], self.block_size)])
        key, value = both.unflatten(-1, (2, -1, self.head_dim)).unbind(1)
        query = rotate(self.q_norm(query.unflatten(-1, (-1, self.head_dim))), cos[length:], sin[length:])
        key = rotate(self.k_norm(key), cos, sin)
        return query, key, value.contiguous(), taps

    def finish(self, x: Tensor, attended: Tensor, taps: Tensor | None, keep: Tensor | None) -> Tensor:
        """The residual stream after this layer, at the slots in ``keep`` or else at all."""
        if self.attention_conv is None or self.mlp_conv is None:
            if keep is not None:
                x, attended = x[keep], attended[keep]
            x = x + self.o_proj(attended)
            return x + self._mlp(self.post_attention_layernorm(x))
        assert taps is not None
        x = x + self.attention_conv.leave(self.o_proj(attended), taps)
        normed, taps = self.mlp_conv.enter(self.post_attention_layernorm(x))
        x = x + self.mlp_conv.leave(self._mlp(normed), taps)
        return x if keep is None else x[keep]

    def _mlp(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)
