"""DFlash2: convolutions inside each block, and a selector that rescores a slot's likeliest tokens."""

from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.drafter.layers import Layer
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants.dflash import Choose, DFlash, SlotChunk
from ds_dflash.kernels.softmax import top_ids, widen


class BlockConv(nn.Module):
    """A pair of causal convolutions inside a block, before and after a sublayer. Starts as the identity."""

    def __init__(self, hidden: int, width: int, group: int, block_size: int) -> None:
        super().__init__()
        self.width, self.group, self.block_size = width, group, block_size
        base = torch.zeros(2, width, hidden)
        base[:, 0] = 1
        self.base_kernel = nn.Parameter(base)
        self.kernel_projection = nn.Linear(hidden, 2 * width * hidden // group, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the dynamic part of the kernel for its output."""
        before, after = self.kernel_projection(x).chunk(2, -1)
        return self.convolve(x, before, side=0), after

    def convolve(self, x: Tensor, dynamic: Tensor, side: int) -> Tensor:
        values = x.reshape(-1, self.block_size, x.shape[-1] // self.group, self.group)
        dynamic = dynamic.reshape(len(values), self.block_size, self.width, -1, 1)
        base = self.base_kernel[side].view(self.width, -1, self.group)
        output = (base[0] + dynamic[:, :, 0]) * values
        for back in range(1, self.width):
            earlier = F.pad(values, (0, 0, 0, 0, back, 0))[:, : self.block_size]
            output = output + (base[back] + dynamic[:, :, back]) * earlier
        return output.reshape(x.shape)


class ConvLayer(Layer):
    mixes_slots = True

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__(shape)
        assert shape.conv_kernel_size and shape.conv_group_size
        sizes = shape.hidden_size, shape.conv_kernel_size, shape.conv_group_size, shape.block_size
        self.attention_conv, self.mlp_conv = BlockConv(*sizes), BlockConv(*sizes)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.attention_conv.enter(self.input_layernorm(x))

    def finish(
        self, x: Tensor, attended: Tensor, carried: Tensor | None, keep: Tensor | None
    ) -> Tensor:
        assert carried is not None
        x = x + self.attention_conv.convolve(self.o_proj(attended), carried, side=1)
        normed, dynamic = self.mlp_conv.enter(self.post_attention_layernorm(x))
        x = x + self.mlp_conv.convolve(self.mlp(normed), dynamic, side=1)
        return x if keep is None else x[keep]


class CandidateSelector(nn.Module):
    def __init__(self, vocab: int, hidden: int, rank: int) -> None:
        super().__init__()
        # One codebook starts at zero. The other starts wide, since the first learns in proportion to it.
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab, rank).normal_(std=0.5))
        self.successor_codebook = nn.Parameter(torch.zeros(vocab, rank))
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logits of ``candidates`` [slots, k], given hidden [slots, H] and previous [slots]."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (F.embedding(candidates, self.successor_codebook) @ query[..., None])[..., 0]


class DFlash2(DFlash):
    default_sizes: ClassVar = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    }
    free_sizes = ("selector_top_k",)
    layer = ConvLayer

    title = "DFlash2"
    architectures = ("DFlash2DraftModel",)
    caveats = ("transformers cannot serve DFlash2, and vLLM serves it only on a GPU.",)
    vllm_scales_embedding = True

    def faults(self) -> Iterator[str]:
        if self.sizes["selector_top_k"] > self.shape.vocab_size:
            yield f"drafter.selector_top_k must be at most the vocabulary's size, {self.shape.vocab_size}."
        if self.shape.hidden_size % self.sizes["conv_group_size"]:
            yield f"drafter.conv_group_size must divide the hidden size, {self.shape.hidden_size}."

    def add_heads(self, drafter: nn.Module) -> None:
        self.selector = CandidateSelector(
            self.shape.vocab_size, self.shape.hidden_size, self.sizes["selector_rank"]
        )
        drafter.candidate_selector, self.top_k = self.selector, self.sizes["selector_top_k"]

    def add_loss(self, terms: Tensor, chunk: SlotChunk) -> tuple[Tensor, Tensor]:
        """A cross-entropy over the candidates. A label that is not among them takes the place of the weakest."""
        scores = chunk.picked + self.selector(chunk.logits.hidden, chunk.previous, chunk.ids)
        offered, among = (
            scores[:, :-1],
            (chunk.ids[:, :-1] == chunk.ids[:, -1:]).any(1, keepdim=True),
        )

        def contested(values: Tensor) -> Tensor:
            return torch.cat(
                [values[:, :-2], torch.where(among, values[:, -2:-1], values[:, -1:])], 1
            )

        rivals = contested(scores)
        lse = rivals.logsumexp(1, keepdim=True)
        selection = lse[:, 0] - scores[:, -1]
        if chunk.target_probs is not None:
            selection = selection.lerp(
                (contested(chunk.target_probs) * (lse - rivals)).sum(1), chunk.soft_share
            )
        return terms + selection, chunk.ids.gather(1, offered.argmax(1, keepdim=True))[:, 0]

    def propose(
        self, logits: Tensor, hidden: Tensor, anchors: Tensor, choose: Choose
    ) -> tuple[Tensor, Tensor]:
        """Only the choice among a slot's candidates has to wait for the token before it."""
        candidates = top_ids(logits.flatten(0, 1), self.top_k).unflatten(0, logits.shape[:2])
        tokens, scores = [anchors], widen(logits.gather(2, candidates))
        for slot, (ids, own) in enumerate(zip(candidates.unbind(1), scores.unbind(1), strict=True)):
            own += self.selector(hidden[:, slot], tokens[-1], ids)
            tokens.append(ids.gather(1, choose(own, slot)[:, None])[:, 0])
        return torch.stack(tokens[1:], 1), scores.new_full(logits.shape, -torch.inf).scatter_(
            2, candidates, scores
        )
