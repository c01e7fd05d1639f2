"""LiLiCorr: DFlash2's convolutions, and a head that picks a path through a block's candidates."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_dflash.drafter.lattice import LOGIT_SCALE, MLP_RATIO, VECTOR_EPS, LatticeHead
from ds_dflash.drafter.layers import Layer
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants.dflash import Choose, DFlash, HeadCost, SlotChunk
from ds_dflash.drafter.variants.dflash2 import ConvLayer
from ds_dflash.kernels.softmax import summarise, top_ids, widen

FIXED_KEYS = {
    "lilicorr_enabled": True,
    "lilicorr_mlp_ratio": float(MLP_RATIO),
    "lilicorr_logit_scale": LOGIT_SCALE,
    "lilicorr_vector_eps": VECTOR_EPS,
}
"""The keys of ``config.json`` for which ``LatticeHead`` implements one value."""
_SERVED_TOP_K = (1, 2, 4, 8, 16)
_LOSS_WEIGHT = 0.25


class LiLiCorr(DFlash):
    """The variant with ``LatticeHead``."""

    default_sizes: ClassVar = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "lilicorr_candidate_topk": 8,
        "lilicorr_hidden_size": 1024,
        "lilicorr_factor_dim": 1024,
        "lilicorr_num_layers": 2,
        "lilicorr_num_heads": 8,
    }
    optional_sizes = ("conv_kernel_size", "conv_group_size")
    layer: type[Layer] = ConvLayer
    reads_blocks = True

    title = "LiLiCorr"
    architectures = ("LiLiCorrDraftModel",)
    caveats = (
        "vLLM 0.36 serves LiLiCorr only on a GPU. llama.cpp, transformers and the dflash package"
        " cannot serve it, and SGLang was not checked.",
    )
    only_vllm = True

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__(shape)
        if shape.conv_kernel_size is None:
            self.layer = Layer

    def faults(self) -> Iterator[str]:
        sizes = self.sizes
        top_k = sizes["lilicorr_candidate_topk"]
        if top_k not in _SERVED_TOP_K or top_k > self.shape.vocab_size:
            yield (
                f"drafter.lilicorr_candidate_topk must be one of {_SERVED_TOP_K}, as vLLM serves"
                " no other, and at most the vocabulary's size."
            )
        if sizes["lilicorr_hidden_size"] % sizes["lilicorr_num_heads"]:
            yield (
                "drafter.lilicorr_num_heads must divide drafter.lilicorr_hidden_size, "
                f"{sizes['lilicorr_hidden_size']}."
            )
        if self.layer is ConvLayer and self.shape.hidden_size % sizes["conv_group_size"]:
            yield f"drafter.conv_group_size must divide the hidden size, {self.shape.hidden_size}."

    def add_heads(self, drafter: nn.Module) -> None:
        self.head = LatticeHead(self.shape)
        drafter.lilicorr = self.head
        self.top_k = self.sizes["lilicorr_candidate_topk"]

    def compile_parts(self, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._step_scores = compiler(_step_scores)

    def use_embedding(self, embedding: Tensor) -> None:
        # vLLM gives the head the table's own rows, whatever the target's embedding scale.
        self._embedding = embedding

    def head_cost(self) -> HeadCost:
        head = self.head
        # The other projections run once for a slot or a block.
        before = (head.token_proj, head.feature_mlp)
        after = (head.factor_input_proj, head.in_head, head.out_head)
        modules = nn.ModuleList([*before, head.layers, *after])
        parameters = sum(weight.numel() for weight in modules.parameters())
        width = self.sizes["lilicorr_hidden_size"]
        attention = self.sizes["lilicorr_num_heads"] * self.shape.draft_tokens * self.top_k
        in_layers = len(head.layers) * ((8 + 2 * MLP_RATIO) * width + 3 * attention)
        around = self.shape.hidden_size + 8 * width + 4 * self.sizes["lilicorr_factor_dim"]
        return HeadCost(len(head.layers), parameters, self.top_k * (in_layers + around))

    def add_loss(self, terms: Tensor, chunk: SlotChunk) -> tuple[Tensor, Tensor]:
        """Add a cross-entropy over the candidates, as far into a block as a draft can be right."""

        def by_block(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, self.shape.draft_tokens))

        assert chunk.states is not None
        candidates = by_block(chunk.ids[:, :-1])
        # With a gradient, ``Logits.connect`` would go back through the head a second time. The
        # layers still learn from this loss, through the states.
        log_probs = by_block(chunk.picked[:, :-1] - chunk.logits.lse[:, None]).detach()
        steps = self._step_scores(
            self.head, self._embedding, candidates.contiguous(), log_probs, by_block(chunk.states)
        )
        scores, is_reached = _after_tokens(steps, candidates, by_block(chunk.previous))

        wanted = (chunk.ids[:, :-1] == chunk.ids[:, -1:]).to(scores.dtype)
        if chunk.target_probs is not None:
            wanted = wanted.lerp(chunk.target_probs[:, :-1], chunk.soft_share)
        scores = scores.flatten(0, 1)
        loss = -(wanted * scores.log_softmax(1)).sum(1)
        terms = terms + _LOSS_WEIGHT * torch.where(is_reached.flatten(), loss, 0)
        return terms, chunk.ids.gather(1, scores.argmax(1, keepdim=True))[:, 0]

    def propose(
        self, logits: Tensor, hidden: Tensor, anchors: Tensor, choose: Choose
    ) -> tuple[Tensor, Tensor]:
        """Return the drafts, and their scores, which are minus infinity for all but the candidates.

        The head runs once. Only the choice of a path goes slot by slot.
        """
        candidates, steps = self._lattice(logits, hidden)
        sequences = torch.arange(len(steps), device=steps.device)
        ranks = [torch.zeros_like(sequences)]
        scores = []
        for slot, slot_steps in enumerate(steps.unbind(1)):
            scores.append(slot_steps[sequences, ranks[-1]])
            ranks.append(choose(scores[-1], slot))
        draft = candidates.gather(2, torch.stack(ranks[1:], 1)[..., None])[..., 0]
        return draft, _over_vocabulary(torch.stack(scores, 1), candidates, logits)

    def propose_after(
        self, logits: Tensor, hidden: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor]:
        blocks = (-1, self.shape.draft_tokens)
        logits = logits.unflatten(0, blocks)
        candidates, steps = self._lattice(logits, hidden.unflatten(0, blocks))
        scores, _ = _after_tokens(steps, candidates, previous.unflatten(0, blocks))
        greedy = candidates.gather(2, scores.argmax(2, keepdim=True))
        return greedy.flatten(), _over_vocabulary(scores, candidates, logits).flatten(0, 1)

    def served_keys(self) -> tuple[dict[str, Any], dict[str, Any]]:
        sizes = {name: size for name, size in self.sizes.items() if size is not None}
        return {}, {"projector_type": "lilicorr", **sizes, **FIXED_KEYS}

    def _lattice(self, logits: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the candidates [blocks, slots, k], and the scores of the steps between them."""
        flat = logits.flatten(0, 1)
        candidates = top_ids(flat, self.top_k)
        lse, _ = summarise(flat)
        log_probs = widen(flat.gather(1, candidates)) - lse[:, None]
        candidates = candidates.unflatten(0, logits.shape[:2])
        log_probs = log_probs.view_as(candidates)
        return candidates, _step_scores(self.head, self._embedding, candidates, log_probs, states)


def _step_scores(
    head: LatticeHead, embedding: Tensor, candidates: Tensor, log_probs: Tensor, states: Tensor
) -> Tensor:
    hidden, context = states.chunk(2, -1)
    return head(F.embedding(candidates, embedding), log_probs, hidden, context[:, 0])


def _after_tokens(steps: Tensor, candidates: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    """Return each slot's scores [blocks, slots, k] after the token ``previous`` [blocks, slots].

    Also return whether a draft can reach the slot by those tokens. It cannot once one of them is no
    candidate; the first candidate then stands in for it.
    """
    is_previous = candidates[:, :-1] == previous[:, 1:, None]
    ranks = F.pad(is_previous.long().argmax(2), (1, 0))
    misses = F.pad((~is_previous.any(2)).cumsum(1), (1, 0))
    rows = ranks[:, :, None, None].expand(-1, -1, 1, steps.shape[3])
    return steps.gather(2, rows)[:, :, 0], misses == 0


def _over_vocabulary(scores: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
    return scores.new_full(logits.shape, -torch.inf).scatter_(2, candidates, scores)
