"""Tiny drafters for the tiny targets, with no weight left at a value that would hide a mix-up."""

import torch

from ds_dflash.compiler import Compiler
from ds_dflash.decoding.cache import KVCache
from ds_dflash.decoding.drafting import DraftRunner
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.exports.card import model_card
from ds_dflash.exports.files import save_drafter
from ds_dflash.kernels.paged import BatchMetadata
from tests import tiny

SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 12,
    "block_size": 4,
    "mask_token_id": 280,
    "target_layer_ids": (1, 3),
    "num_target_layers": 6,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 321.0},
    "max_positions": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
VARIANTS = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 5},
    "dspark": {"markov_rank": 6, "sample_from_anchor": True},
}
LILICORR = {
    "conv_kernel_size": 2,
    "conv_group_size": 8,
    "lilicorr_candidate_topk": 4,
    "lilicorr_hidden_size": 16,
    "lilicorr_factor_dim": 12,
    "lilicorr_num_layers": 1,
    "lilicorr_num_heads": 2,
}
"""It is not among ``VARIANTS``: many slow tests run for each of those, and would show nothing new for it."""
SIZES_OF = VARIANTS | {"lilicorr": LILICORR}
PROMPT = [(37 * index + 11) % 256 for index in range(20)]


def make_shape(variant="dflash", **changes):
    return DrafterShape(variant=variant, **{**SIZES, **SIZES_OF[variant], **changes})


def scramble(module):
    """Fresh norms are all ones, and fresh convolutions, selectors and Markov heads do nothing."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.normal_(1.0 if parameter.dim() in (1, 3) else 0.0, 0.25)
        # With a tied head and positive weights here, every slot would only predict its own mask token.
        module.norm.weight.normal_()
        for name, parameter in module.named_parameters():
            if "q_norm" in name:
                # Sharp attention makes the drafts depend on single positions, not on an average of the context.
                parameter.mul_(4)
    return module.eval()


def make_drafter(variant="dflash", **changes):
    return scramble(Drafter(make_shape(variant, **changes))).requires_grad_(False)


def export(drafter, folder, target="owner/model", dtype=torch.float32):
    save_drafter(folder, drafter.shape, drafter.state_dict(), dtype, model_card(drafter.shape, str(target), {}))
    return str(folder)


def random_features(tokens):
    return torch.randn(2, tokens, SIZES["hidden_size"], generator=torch.Generator().manual_seed(2))


def propose(drafter, target, features, anchor, tokens=None):
    """One greedy draft and its scores."""
    ends = target.get_input_embeddings().weight, target.get_output_embeddings().weight
    return propose_with(drafter, *ends, features, anchor, tokens)


@torch.no_grad()
def propose_with(drafter, embedding, head, features, anchor, tokens=None):
    runner = DraftRunner(drafter, embedding, head, Compiler("none", head.device), tokens)
    cache = KVCache(pages=16)
    table, length = torch.arange(16)[None], torch.tensor([features.shape[1]])
    runner.extend_context(cache, BatchMetadata.uniform(table, 0 * length, int(length)), list(features))
    draft, scores = runner.propose(cache, table, length, torch.tensor([anchor]), lambda scores, _: scores.argmax(-1))
    return draft[0], scores[0]


def side_by_side(features):
    """The layout that peers take: [1, tokens, tapped layers * H]."""
    return torch.cat(list(features), -1)[None]
