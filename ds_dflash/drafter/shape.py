"""Everything that decides which function a drafter computes, apart from its weights."""

from typing import Any

from pydantic import Field

from ds_dflash.config.models import Variant
from ds_dflash.config.section import Section


class DrafterShape(Section, extra="allow"):
    """Stored in checkpoints, and translated to and from the ``config.json`` that serving engines read."""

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
    num_target_layers: int | None
    """None only as read from speculators' format, which does not record it."""
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    """On all four of the attention's projections. Only a drafter that was first trained elsewhere has them."""
    rope_parameters: dict[str, Any]
    """As in transformers: at least ``rope_type`` and ``rope_theta``."""
    max_positions: int
    embedding_scale: float = 1.0
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None

    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    causal_layers: tuple[int, ...] = ()
    """Layers in which a slot does not see later slots. Only drafters trained elsewhere have them."""
    logit_multiplier: float = 1.0
    logit_softcap: float | None = None
    """With the multiplier, applied to the head's logits in decoding. Only drafters trained elsewhere have them."""

    # The variants' sizes. Those of an added variant are extra fields.
    __pydantic_extra__: dict[str, int] = Field(init=False)
    conv_kernel_size: int | None = None
    conv_group_size: int | None = None
    selector_rank: int | None = None
    selector_top_k: int | None = None
    markov_rank: int | None = None

    sample_from_anchor: bool = False
    """Slot j predicts the token at p + j + 1, not the one at p + j, so the anchor's slot predicts too."""

    @property
    def first_slot(self) -> int:
        """The slot that predicts the token after the anchor."""
        return 0 if self.sample_from_anchor else 1

    @property
    def draft_tokens(self) -> int:
        return self.block_size - self.first_slot
