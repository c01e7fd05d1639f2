"""Everything that decides which function a drafter computes, apart from its weights."""

from typing import Any

from pydantic import Field

from ds_dflash.config.models import Variant
from ds_dflash.config.section import Section


class DrafterShape(Section, extra="allow"):
    """A drafter's architecture.

    Checkpoints store it, and it is translated to and from the ``config.json`` that serving engines
    read. Some fields differ from their defaults only in drafters that other training tools made.
    """

    variant: Variant = "dflash"
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    """The tapped layers: those of the target whose outputs the drafter reads."""
    num_target_layers: int | None
    """The target's depth. The format of the speculators library lacks it, and gives None."""
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    """Whether all four attention projections have a bias. Only other tools set it."""
    rope_parameters: dict[str, Any]
    """RoPE's settings, as in transformers, with at least ``rope_type`` and ``rope_theta``."""
    max_positions: int
    embedding_scale: float = 1.0
    """The factor by which the target multiplies its token embeddings, as Gemma does."""
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None

    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    causal_layers: tuple[int, ...] = ()
    """The layers in which a slot does not see later slots. Only other tools set them."""
    logit_multiplier: float = 1.0
    logit_softcap: float | None = None
    """Decoding applies the multiplier, then this cap, to the logits. Only other tools set them."""

    # The variants' own sizes, which docs/config.md describes under ``drafter``. Those of a variant
    # that a user adds are pydantic's extra fields.
    __pydantic_extra__: dict[str, int] = Field(init=False)
    conv_kernel_size: int | None = None
    conv_group_size: int | None = None
    selector_rank: int | None = None
    selector_top_k: int | None = None
    markov_rank: int | None = None
    lilicorr_candidate_topk: int | None = None
    lilicorr_hidden_size: int | None = None
    lilicorr_factor_dim: int | None = None
    lilicorr_num_layers: int | None = None
    lilicorr_num_heads: int | None = None

    sample_from_anchor: bool = False
    """Whether the anchor's slot predicts too.

    With the anchor at position p, slot j then predicts the token at p + j + 1, and not at p + j.
    """

    @property
    def first_slot(self) -> int:
        """The slot that predicts the token after the anchor."""
        return 0 if self.sample_from_anchor else 1

    @property
    def draft_tokens(self) -> int:
        """The number of tokens that one block predicts."""
        return self.block_size - self.first_slot

    @property
    def has_candidates(self) -> bool:
        """Whether a draft token is chosen among only a few of its slot's likeliest tokens."""
        return bool(self.selector_top_k or self.lilicorr_candidate_topk)

    def window_of(self, layer: int) -> int | None:
        """Return the layer's sliding window, or None if it sees the whole context."""
        return self.sliding_window if layer in self.sliding_layers else None
