"""DFlash2: convolutions inside each block, and a selector that rescores the likeliest tokens."""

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
    """Two causal convolutions inside a block: one before a sublayer (side 0) and one after (1).

    The sublayer is the attention or the MLP. A kernel spans ``width`` slots. It is a trained base,
    which is the same for all slots, plus a dynamic part, which is computed from the sublayer's
    input and shared by ``group`` channels. Both convolutions start as the identity.
    """

    def __init__(self, hidden: int, width: int, group: int, block_size: int) -> None:
        super().__init__()
        self.width = width
        self.group = group
        self.block_size: int | Tensor = block_size
        """As a tensor, it lets blocks of every size share one compiled graph."""
        base = torch.zeros(2, width, hidden)
        base[:, 0] = 1
        self.base_kernel = nn.Parameter(base)
        self.kernel_projection = nn.Linear(hidden, 2 * width * hidden // group, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sublayer's input, and the dynamic part of the kernel for its output."""
        before, after = self.kernel_projection(x).chunk(2, -1)
        return self.convolve(x, before, side=0), after

    def convolve(self, x: Tensor, dynamic: Tensor, side: int) -> Tensor:
        """Convolve ``x`` [blocks * block_size, hidden] along the slots of each block."""
        values = x.unflatten(1, (-1, self.group))
        dynamic = dynamic.unflatten(1, (self.width, -1, 1))
        base = self.base_kernel[side].view(self.width, -1, self.group)
        slots = torch.arange(len(x), device=x.device) % self.block_size
        output = (base[0] + dynamic[:, 0]) * values
        for lag in range(1, self.width):
            earlier = F.pad(values, (0, 0, 0, 0, lag, 0))[: len(x)]
            earlier = earlier.masked_fill(slots[:, None, None] < lag, 0)
            output = output + (base[lag] + dynamic[:, lag]) * earlier
        return output.reshape(x.shape)


class ConvLayer(Layer):
    """A layer with a ``BlockConv`` around its attention and another around its MLP."""

    mixes_slots = True

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__(shape)
        assert shape.conv_kernel_size and shape.conv_group_size
        self.attention_conv = BlockConv(
            shape.hidden_size, shape.conv_kernel_size, shape.conv_group_size, shape.block_size
        )
        self.mlp_conv = BlockConv(
            shape.hidden_size, shape.conv_kernel_size, shape.conv_group_size, shape.block_size
        )

    def use_block_size(self, size: int) -> None:
        super().use_block_size(size)
        for conv in (self.attention_conv, self.mlp_conv):
            conv.block_size = torch.tensor(size, device=conv.base_kernel.device)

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
    """Scores how well each of a slot's *candidates*, its likeliest tokens, fits the token before.

    The two *codebooks* are embedding tables of width ``rank``: one for the token before the slot,
    and one for the candidates.
    """

    def __init__(self, vocab: int, hidden: int, rank: int) -> None:
        super().__init__()
        # One codebook starts at zero. The other starts large, since the zero one's gradient is in
        # proportion to it.
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab, rank).normal_(std=0.5))
        self.successor_codebook = nn.Parameter(torch.zeros(vocab, rank))
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)

    def forward(
        self,
        hidden: Tensor,  # [slots, hidden]
        previous: Tensor,  # [slots]
        candidates: Tensor,  # [slots, k]
    ) -> Tensor:
        """Return what to add to the logits of ``candidates``."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (F.embedding(candidates, self.successor_codebook) @ query[..., None])[..., 0]


class DFlash2(DFlash):
    """The variant with ``ConvLayer`` and ``CandidateSelector``."""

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
        vocab_size = self.shape.vocab_size
        if self.sizes["selector_top_k"] > vocab_size:
            yield f"drafter.selector_top_k must be at most the vocabulary's size, {vocab_size}."
        if self.shape.hidden_size % self.sizes["conv_group_size"]:
            yield f"drafter.conv_group_size must divide the hidden size, {self.shape.hidden_size}."

    def add_heads(self, drafter: nn.Module) -> None:
        self.selector = CandidateSelector(
            self.shape.vocab_size, self.shape.hidden_size, self.sizes["selector_rank"]
        )
        drafter.candidate_selector = self.selector
        self.top_k = self.sizes["selector_top_k"]

    def add_loss(self, terms: Tensor, chunk: SlotChunk) -> tuple[Tensor, Tensor]:
        """Add a cross-entropy over the candidates. A label not among them replaces the weakest."""
        # [slots, top_k + 1]: the candidates, then the label.
        scores = chunk.picked + self.selector(chunk.logits.hidden, chunk.previous, chunk.ids)
        candidate_scores = scores[:, :-1]
        has_label = (chunk.ids[:, :-1] == chunk.ids[:, -1:]).any(1, keepdim=True)

        contenders = _include_label(scores, has_label)
        lse = contenders.logsumexp(1, keepdim=True)
        loss = lse[:, 0] - scores[:, -1]
        if chunk.target_probs is not None:
            soft_loss = (_include_label(chunk.target_probs, has_label) * (lse - contenders)).sum(1)
            loss = loss.lerp(soft_loss, chunk.soft_share)
        terms = terms + loss
        greedy = chunk.ids.gather(1, candidate_scores.argmax(1, keepdim=True))[:, 0]
        return terms, greedy

    def propose(
        self, logits: Tensor, hidden: Tensor, anchors: Tensor, choose: Choose
    ) -> tuple[Tensor, Tensor]:
        """Return the drafts, and their scores, which are minus infinity for all but the candidates.

        All slots' candidates are found at once. Only the choice among them goes slot by slot, as it
        needs the token before.
        """
        candidates = top_ids(logits.flatten(0, 1), self.top_k).unflatten(0, logits.shape[:2])
        scores = widen(logits.gather(2, candidates))  # [sequences, slots, top_k]
        tokens = [anchors]
        by_slot = zip(candidates.unbind(1), scores.unbind(1), strict=True)
        for slot, (ids, slot_scores) in enumerate(by_slot):
            slot_scores += self.selector(hidden[:, slot], tokens[-1], ids)
            chosen = choose(slot_scores, slot)
            tokens.append(ids.gather(1, chosen[:, None])[:, 0])
        draft = torch.stack(tokens[1:], 1)
        vocabulary_scores = scores.new_full(logits.shape, -torch.inf)
        return draft, vocabulary_scores.scatter_(2, candidates, scores)


def _include_label(values: Tensor, has_label: Tensor) -> Tensor:
    """Reduce [slots, top_k + 1] to the top_k columns that compete in the loss.

    These are the candidates'. Unless the label is among them, its column replaces the weakest.
    """
    stronger = values[:, :-2]
    last = torch.where(has_label, values[:, -2:-1], values[:, -1:])
    return torch.cat([stronger, last], 1)
