"""The drafter's layer and its parts.

The layer is a pre-norm Qwen3 layer whose keys and values also cover the *context*: one vector for
each token before the anchor, made from the target's tapped states.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError, explained
from ds_dflash.kernels import fp8
from ds_dflash.kernels.softmax import widen
from ds_dflash.kernels.swiglu import mlp_in_fp8, swiglu


class RMSNorm(nn.Module):
    """An RMS norm that rounds to the input's type before it applies its weight.

    The serving engines do the same.
    """

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        inverse_rms = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return self.weight * (wide * inverse_rms).to(x.dtype)


class Projection(nn.Module):
    """A linear layer that trains in FP8 if ``cast`` holds an FP8 copy of its weight.

    ``Drafter.cast_to_fp8`` sets that. In eval mode the layer uses the weight itself, as a server
    will.
    """

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=0.02))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.cast: fp8.BothLayouts | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.cast is not None and self.training:
            product = fp8.trained_linear(x, self.weight, self.cast)
            return product if self.bias is None else product + self.bias
        return F.linear(x, self.weight, self.bias)


class Rotary:
    """Computes RoPE's angles in fp32.

    It is not a module, so that casting the drafter to bf16 cannot round the frequencies.
    """

    def __init__(self, shape: DrafterShape) -> None:
        rope_type = shape.rope_parameters["rope_type"]
        if rope_type == "default":
            exponents = torch.arange(0, shape.head_dim, 2, device="cpu").float() / shape.head_dim
            self.frequencies = 1.0 / shape.rope_parameters["rope_theta"] ** exponents
            self.amplitude = 1.0
        elif rope_type in ("linear", "yarn", "llama3"):
            self.frequencies, self.amplitude = _scaled_rope(shape, rope_type)
        else:
            raise UserError(
                f"The drafter's rope_type '{rope_type}' is not supported: "
                "only default, linear, yarn, llama3."
            )

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos and sin, each [positions, head_dim / 2]."""
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[:, None] * self.frequencies
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


def _scaled_rope(shape: DrafterShape, rope_type: str) -> tuple[Tensor, float]:
    """Return the frequencies, and the factor on cos and sin, as transformers computes them."""
    if "factor" not in shape.rope_parameters:
        raise UserError(
            f"The drafter's rope_parameters are of type '{rope_type}' but have no factor."
        )
    problem = f"The drafter's rope_parameters {shape.rope_parameters} cannot be computed"
    with torch.device("cpu"), explained(problem, Exception):
        config = Qwen3Config(
            head_dim=shape.head_dim,
            max_position_embeddings=shape.max_positions,
            rope_parameters=dict(shape.rope_parameters),
        )
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](config)
        if not (frequencies * amplitude).isfinite().all():
            raise ValueError("they give no finite angles")
    return frequencies, amplitude


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply half-split RoPE to [tokens, heads, head_dim], with cos and sin from ``Rotary``."""
    halves = x.unflatten(-1, (2, -1))
    signed_sin = torch.stack([-sin, sin], 1)[:, None]
    return (halves * cos[:, None, None] + halves.flip(-2) * signed_sin).flatten(-2).to(x.dtype)


def expand_blocks(compact: Tensor, block_size: int) -> Tensor:
    """Expand [blocks + 1, n] to [blocks * block_size, n].

    ``compact`` has a vector for each anchor, and a last one for the mask token, which fills all the
    other slots of every block.
    """
    anchors = compact[:-1, None]
    mask_token = compact[None, -1:]
    other_slots = mask_token.expand(len(anchors), block_size - 1, -1)
    return torch.cat([anchors, other_slots], 1).flatten(0, 1)


class Layer(nn.Module):
    """One layer, in two halves: ``project`` comes before attention, and ``finish`` after it.

    So two layers can skip work without recompiling the attention kernel: the first projects the
    mask token only once, and the last finishes only the slots whose states are wanted.
    """

    mixes_slots = False
    """Whether slots affect each other outside attention. If so, no slot's work can be skipped."""

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        hidden = shape.hidden_size
        eps = shape.rms_norm_eps
        bias = shape.attention_bias
        self.head_dim = shape.head_dim
        self.block_size = shape.block_size
        self.input_layernorm = RMSNorm(hidden, eps)
        self.q_proj = Projection(hidden, shape.num_heads * shape.head_dim, bias)
        self.kv_proj = Projection(hidden, 2 * shape.num_kv_heads * shape.head_dim, bias)
        self.q_norm = RMSNorm(shape.head_dim, eps)
        self.k_norm = RMSNorm(shape.head_dim, eps)
        self.o_proj = Projection(shape.num_heads * shape.head_dim, hidden, bias)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.gate_up_proj = Projection(hidden, 2 * shape.intermediate_size)
        self.down_proj = Projection(shape.intermediate_size, hidden)

    def use_block_size(self, size: int) -> None:
        """Take blocks of ``size`` from now on. Decoding may use shorter ones than training."""
        module: Any
        for module in self.modules():
            if hasattr(module, "block_size"):
                module.block_size = size

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the attention's input, and any tensor that a subclass carries to ``finish``."""
        return self.input_layernorm(x), None

    def project(
        self,
        x: Tensor,  # [slots, hidden]
        context: Tensor,  # [context tokens, hidden]
        cos: Tensor,  # for the context, then the slots
        sin: Tensor,
        compact: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the queries, the keys, the values, and what ``enter`` carries to ``finish``.

        The queries are the slots'. The keys and values are the context's, then the slots'. With
        ``compact``, ``x`` is [blocks + 1, hidden]: the anchors, then the mask token, which is thus
        projected only once.
        """
        x, carried = self.enter(x)
        context_len = len(context)
        query = self.q_proj(x)
        kv = self.kv_proj(torch.cat([context, x]))
        if compact:
            query = expand_blocks(query, self.block_size)
            kv = torch.cat([kv[:context_len], expand_blocks(kv[context_len:], self.block_size)])
        query = self.q_norm(query.unflatten(-1, (-1, self.head_dim)))
        query = rotate(query, cos[context_len:], sin[context_len:])
        key, value = self.keys_and_values(kv, cos, sin)
        return query, key, value.contiguous(), carried

    def keys_and_values(self, kv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the output of ``kv_proj`` into keys and values [tokens, kv_heads, head_dim]."""
        key, value = kv.unflatten(-1, (2, -1, self.head_dim)).unbind(1)
        return rotate(self.k_norm(key), cos, sin), value

    def finish(
        self, x: Tensor, attended: Tensor, carried: Tensor | None, keep: Tensor | None
    ) -> Tensor:
        """Return the residual stream after this layer, for the slot indices in ``keep`` or all.

        ``x`` is the layer's input, ``attended`` the attention's output, and ``carried`` is from
        ``project``.
        """
        if keep is not None:
            x = x[keep]
            attended = attended[keep]
        x = x + self.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))

    def mlp(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up_proj
        down = self.down_proj
        if self.training and gate_up.cast is not None and down.cast is not None:
            return mlp_in_fp8(x, gate_up.weight, down.weight, (gate_up.cast, down.cast))
        return down(swiglu(gate_up(x)))
