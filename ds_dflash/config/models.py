"""The ``target``, ``drafter`` and ``loss`` sections of the run config."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ds_dflash.config.section import DECIDES_RESPONSES, NameOrFolder, Resume, Section

Precision = Literal["fp32", "bf16", "fp8"]
Variant = Literal["dflash", "dflash2", "dspark"]


class TargetConfig(Section):
    """The frozen model that the drafter will serve."""

    model: Annotated[NameOrFolder, Resume.SAME_TARGET, DECIDES_RESPONSES]
    """The target's Hugging Face Hub name, or a folder with its config, tokenizer and safetensors weights."""
    precision: Precision | None = None
    """Precision of its forward pass. Default: `fp32` if `train.precision` is `fp32`, else `bf16`."""
    trust_remote_code: Annotated[bool, Resume.FREE] = False
    """Run the Python code that comes with the model."""
    check_responses: Annotated[bool, Resume.FREE] = True
    """Before training, warn if the responses in a few rows are not what the target itself would write."""
    random_weights: Annotated[bool, DECIDES_RESPONSES] = False
    """Give the target random weights, so that none are downloaded. For trials of speed and memory only."""


class DrafterConfig(Section):
    """The drafter. A size that is not given follows `init_from` if there is one, else the default named here."""

    variant: Variant = "dflash"
    """Every engine serves `dflash`; the others accept more tokens."""
    init_from: Annotated[NameOrFolder | None, Resume.FREE] = None
    """Folder or Hub name of a drafter to start from, in the standard format or speculators'."""
    num_layers: PositiveInt | None = None
    """Default: 5."""
    block_size: int | None = Field(default=None, ge=2)
    """Slots in a block, the anchor included. Default: 16."""
    target_layer_ids: tuple[int, ...] | None = None
    """Target layers whose outputs the drafter reads. Default: five, evenly spaced from 1 to the third from last."""
    mask_token_id: NonNegativeInt | None = None
    """A row of the target's embedding that text does not use. Default: such a row is looked for."""
    intermediate_size: PositiveInt | None = None
    """Width of the MLP. Default: the target's; three times the hidden size for a mixture of experts."""
    num_heads: PositiveInt | None = None
    """Query heads. Default: the target's."""
    num_kv_heads: PositiveInt | None = None
    """Key and value heads. Default: the target's."""
    head_dim: int | None = Field(default=None, gt=0, multiple_of=2)
    """Default: the target's."""
    sliding_window: PositiveInt | None = None
    """A query of a sliding layer sees keys fewer than this many positions away. Default: no sliding layers."""
    sliding_layers: tuple[NonNegativeInt, ...] | None = None
    """The drafter layers that use `sliding_window`. Default: all."""
    conv_kernel_size: PositiveInt | None = None
    """`dflash2`: taps of the convolution. Default: 2."""
    conv_group_size: PositiveInt | None = None
    """`dflash2`: channels that share a dynamic tap. Default: 16."""
    selector_rank: PositiveInt | None = None
    """`dflash2`: width of the selector's codebooks. Default: 256."""
    selector_top_k: PositiveInt | None = None
    """`dflash2`: candidates that the selector rescores in each slot. Default: 16."""
    markov_rank: PositiveInt | None = None
    """`dspark`: width of the previous-token head. Default: 256."""


class LossConfig(Section):
    """The training signal. With no term given, it is `ce: 1`, or `ce: 0.1, tv: 1.8` for `dspark`."""

    ce: NonNegativeFloat | None = None
    """Weight of the cross-entropy with each slot's label; see `labels`."""
    kl: NonNegativeFloat | None = None
    """Weight of the KL divergence from the target's next-token distribution."""
    tv: NonNegativeFloat | None = None
    """Weight of the total variation (half the L1 distance) from the target's next-token distribution."""
    labels: Literal["data", "target"] = "data"
    """The token that a slot learns to predict: the one in the `data`, or the `target`'s greedy choice there."""
    top_k: PositiveInt = 32
    """`kl` and `tv` compare this many of the target's likeliest tokens, and lump the rest together."""
    weights: Literal["decay", "dpace"] = "decay"
    """How a block's slots are weighted, since late ones are rarely accepted: `decay` falls exponentially along the
    block; `dpace` (D-PACE) follows the drafter's own chance of getting that far."""
    gamma: PositiveFloat | None = None
    """`decay` falls by a factor of e over this many slots. Default: 7, 5 and 4 for blocks of 16, 10 and 8, and in line
    with those for others."""
    slot_sampling: bool = True
    """Compute the loss on a random half of the slots, weighted to be unbiased. Faster, but noisier."""

    @model_validator(mode="after")
    def _some_term_counts(self) -> Self:
        given = [weight for weight in (self.ce, self.kl, self.tv) if weight is not None]
        if given and not any(given):
            raise ValueError("every term has weight 0; set loss.ce, loss.kl or loss.tv above 0")
        return self

    @property
    def teacher_width(self) -> int:
        """How many of the target's top tokens the loss needs at each position."""
        if self.kl or self.tv:
            return self.top_k
        return 1 if self.labels == "target" else 0
