"""LiLiCorr's head: a small transformer that reads all of a block's candidates at once.

A slot's *candidates* are its k likeliest tokens, best first, and a block's form its *lattice*. The
head scores each step through the lattice, from a candidate to one of the next slot. Its modules and
the sizes of its tensors are named and laid out as vLLM loads them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.drafter.layers import RMSNorm
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.kernels.softmax import widen

MLP_RATIO = 2
LOGIT_SCALE = 8.0
"""A step's score is a cosine times this."""
VECTOR_EPS = 1e-4
"""The least length by which a vector is divided for a cosine."""
_FEATURES = 5


class Mlp(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(inputs, inner)
        self.down_proj = nn.Linear(inner, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.up_proj(x)))


class BiasedAttention(nn.Module):
    """Attention with no mask and no RoPE, whose scores get a trained bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """``x`` is [blocks, candidates, width], and ``bias`` [heads, candidates, candidates]."""
        query, key, value = self.in_proj(x).unflatten(2, (3, len(bias), -1)).permute(2, 0, 3, 1, 4)
        # A fused kernel would save little: the bias's gradient is as large as the scores.
        scores = widen(query @ key.mT) * query.shape[-1] ** -0.5 + bias
        attended = scores.softmax(-1).to(x.dtype) @ value
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class LatticeLayer(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(width, eps)
        self.attn = BiasedAttention(width)
        self.mlp_norm = RMSNorm(width, eps)
        self.mlp = Mlp(width, MLP_RATIO * width, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x), bias)
        return x + self.mlp(self.mlp_norm(x))


class LatticeHead(nn.Module):
    """Gives each candidate a vector for arriving at it and one for leaving it."""

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        hidden = shape.hidden_size
        width = shape.lilicorr_hidden_size
        factor_dim = shape.lilicorr_factor_dim
        heads = shape.lilicorr_num_heads
        top_k = shape.lilicorr_candidate_topk
        assert width and factor_dim and heads and top_k and shape.lilicorr_num_layers
        eps = shape.rms_norm_eps

        self.token_proj = nn.Identity() if width == hidden else nn.Linear(hidden, width)
        self.pass_hidden_proj = nn.Linear(hidden, width)
        self.feature_norm = nn.LayerNorm(_FEATURES)
        self.feature_mlp = Mlp(_FEATURES, width, width)
        self.slot_embedding = nn.Parameter(torch.zeros(1, 1, shape.block_size - 1, 1, width))
        self.rank_embedding = nn.Parameter(torch.zeros(1, 1, 1, top_k, width))

        self.relative_slot_bias = nn.Parameter(torch.zeros(heads, 2 * shape.block_size - 1))
        self.same_slot_bias = nn.Parameter(torch.zeros(heads))
        layers = (LatticeLayer(width, eps) for _ in range(shape.lilicorr_num_layers))
        self.layers = nn.ModuleList(layers)
        self.output_norm = RMSNorm(width, eps)

        self.context_proj = nn.Linear(hidden, width)
        self.anchor_norm = RMSNorm(width, eps)
        self.factor_input_proj = nn.Linear(3 * width, width)
        self.in_head = nn.Linear(width, factor_dim)
        self.out_head = nn.Linear(width, factor_dim)
        self.anchor_out_head = nn.Linear(width, factor_dim)
        self._prefer_first_candidates()

    @torch.no_grad()
    def _prefer_first_candidates(self) -> None:
        """Make a new head's greedy drafts those of the layers alone.

        The logits are no part of a score, so a wholly random head would draft at random among the
        candidates. Here channel 0 marks each slot's first candidate, nothing else writes to it, and
        the scores read only that channel. The marks grow with the root of a width, as the length of
        the other channels does.
        """
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear) and not name.endswith(("in_proj", "up_proj")):
                module.weight[0] = 0
                module.bias[0] = 0
        self.rank_embedding[..., 0, 0] = self.in_head.in_features**0.5 / 4
        self.factor_input_proj.weight[0, 0] = 1
        self.in_head.weight[0, 0] = 1 / 4
        for head in (self.out_head, self.anchor_out_head):
            head.weight.zero_()
            head.bias.zero_()
            head.bias[0] = head.out_features**0.5 / 4

    def forward(
        self,
        embeddings: Tensor,  # [blocks, slots, k, hidden]: the target's, of the candidates
        log_probs: Tensor,  # [blocks, slots, k]: theirs, over the whole vocabulary
        hidden: Tensor,  # [blocks, slots, hidden]: the slots' states
        context: Tensor,  # [blocks, hidden]: that of the token before the anchor
    ) -> Tensor:
        """Return the steps' scores [blocks, slots, k candidates before, k candidates].

        The first slot follows the anchor, so its k rows are equal. A block may have fewer slots
        than in training.
        """
        _, slots, top_k = log_probs.shape
        features = self.feature_norm(_features(log_probs).to(hidden.dtype))
        features = F.silu(self.feature_mlp.up_proj(features))
        x = self.token_proj(embeddings) + self.pass_hidden_proj(hidden)[:, :, None]
        x = x + F.linear(features, self.feature_mlp.down_proj.weight)
        # Added above, this bias would have the very gradient of ``token_proj``'s, and inductor's
        # C++ for one bf16 sum with two outputs does not compile.
        by_slot = self.slot_embedding[0, :, :slots] + self.feature_mlp.down_proj.bias
        x = x + by_slot + self.rank_embedding[0]

        x = x.flatten(1, 2)
        bias = self._attention_bias(slots, top_k)
        for layer in self.layers:
            x = layer(x, bias)
        x = self.output_norm(x).unflatten(1, (slots, top_k))

        anchor = self.anchor_norm(self.context_proj(context))[:, None, None]
        joined = torch.cat([x, anchor.expand_as(x), x * anchor], -1)
        factors = F.silu(self.factor_input_proj(joined))
        from_anchor = self.anchor_out_head(anchor).expand(-1, -1, top_k, -1)
        leaving = torch.cat([from_anchor, self.out_head(factors)[:, :-1]], 1)
        return LOGIT_SCALE * widen(_unit(leaving) @ _unit(self.in_head(factors)).mT)

    def _attention_bias(self, slots: int, top_k: int) -> Tensor:
        """Return [heads, slots * k, slots * k]. It depends only on the two candidates' slots."""
        slot = torch.arange(slots, device=self.same_slot_bias.device)
        distance = slot[:, None] - slot
        middle = self.relative_slot_bias.shape[1] // 2
        bias = self.relative_slot_bias[:, middle + distance]
        bias = torch.where(distance == 0, bias + self.same_slot_bias[:, None, None], bias)
        bias = bias[:, :, None, :, None].expand(-1, -1, top_k, -1, top_k)
        return bias.reshape(-1, slots * top_k, slots * top_k)


def _features(log_probs: Tensor) -> Tensor:
    """Describe how likely each candidate is, as [blocks, slots, k, features]."""
    top_k = log_probs.shape[-1]
    rank = torch.arange(top_k, device=log_probs.device).expand_as(log_probs)
    behind_first = log_probs - log_probs[..., :1]
    columns = [log_probs, log_probs.exp(), behind_first, rank / max(top_k - 1, 1), rank == 0]
    return torch.stack([column.to(log_probs.dtype) for column in columns], -1)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors, dim=-1, eps=VECTOR_EPS)
