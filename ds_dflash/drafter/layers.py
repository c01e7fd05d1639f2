"""One drafter layer: a pre-norm Qwen3 layer whose keys and values also cover the target's context."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.kernels import fp8
from ds_dflash.kernels.gated import gate, mlp_in_fp8
from ds_dflash.kernels.softmax import widen


class RMSNorm(nn.Module):
    """Rounds before it applies the weight, as the engines do."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        return self.weight * (
            wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        ).to(x.dtype)


class Projection(nn.Module):
    """A linear layer. Given an FP8 ``cast`` of its weight it trains in FP8, but evaluates as served."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=0.02))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.cast: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.cast is not None and self.training:
            product = fp8.trained_linear(x, self.weight, self.cast)
            return product if self.bias is None else product + self.bias
        return F.linear(x, self.weight, self.bias)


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

    mixes_slots = False  # outside attention; if it does, no slot's work can be skipped

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        hidden, eps, bias = shape.hidden_size, shape.rms_norm_eps, shape.attention_bias
        self.head_dim, self.block_size = shape.head_dim, shape.block_size
        self.input_layernorm = RMSNorm(hidden, eps)
        self.q_proj = Projection(hidden, shape.num_heads * shape.head_dim, bias)
        self.kv_proj = Projection(hidden, 2 * shape.num_kv_heads * shape.head_dim, bias)
        self.q_norm = RMSNorm(shape.head_dim, eps)
        self.k_norm = RMSNorm(shape.head_dim, eps)
        self.o_proj = Projection(shape.num_heads * shape.head_dim, hidden, bias)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.gate_up_proj = Projection(hidden, 2 * shape.intermediate_size)
        self.down_proj = Projection(shape.intermediate_size, hidden)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The attention's input, and anything that a variant's layer carries over to ``finish``."""
        return self.input_layernorm(x), None

    def project(
        self, x: Tensor, context: Tensor, cos: Tensor, sin: Tensor, distinct: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries for the slots; keys and values for the context, then the slots; and what ``enter`` carries.

        With ``distinct``, ``x`` is what ``spread`` takes, and the mask token is projected once for all its slots.
        """
        x, carried = self.enter(x)
        length = len(context)
        query, both = self.q_proj(x), self.kv_proj(torch.cat([context, x]))
        if distinct:
            query = spread(query, self.block_size)
            both = torch.cat([both[:length], spread(both[length:], self.block_size)])
        query = rotate(
            self.q_norm(query.unflatten(-1, (-1, self.head_dim))), cos[length:], sin[length:]
        )
        key, value = self.keys_and_values(both, cos, sin)
        return query, key, value.contiguous(), carried

    def keys_and_values(self, both: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Each [rows, heads, head_dim], from the output of ``kv_proj``."""
        key, value = both.unflatten(-1, (2, -1, self.head_dim)).unbind(1)
        return rotate(self.k_norm(key), cos, sin), value

    def finish(
        self, x: Tensor, attended: Tensor, carried: Tensor | None, keep: Tensor | None
    ) -> Tensor:
        """The residual stream after this layer, at the slots in ``keep`` or else at all."""
        if keep is not None:
            x, attended = x[keep], attended[keep]
        x = x + self.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))

    def mlp(self, x: Tensor) -> Tensor:
        first, second = self.gate_up_proj, self.down_proj
        if self.training and first.cast is not None and second.cast is not None:
            return mlp_in_fp8(x, first.weight, second.weight, (first.cast, second.cast))
        return second(gate(first(x)))
