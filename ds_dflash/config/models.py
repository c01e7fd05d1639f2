"""The ``target``, ``drafter`` and ``loss`` sections of the run config."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ds_dflash.config.section import (
    DECIDES_RESPONSES,
    NameOrFolder,
    Resume,
    Section,
    Size,
    SmallSize,
    Tokens,
    Tuned,
    Weight,
)

Precision = Literal["fp32", "bf16", "fp8"]
# Each variant's class, as module:name. It is not imported, so that reading a config does not wait
# for torch.
VARIANTS = {
    "dflash": "ds_dflash.drafter.variants.dflash:DFlash",
    "dflash2": "ds_dflash.drafter.variants.dflash2:DFlash2",
    "dspark": "ds_dflash.drafter.variants.dspark:DSpark",
    "lilicorr": "ds_dflash.drafter.variants.lilicorr:LiLiCorr",
}


def _registered(name: str) -> str:
    if name not in VARIANTS:
        raise ValueError(f"must be one of {', '.join(VARIANTS)}, not {name!r:.60}")
    return name


Variant = Annotated[str, AfterValidator(_registered)]


class TargetConfig(Section):
    """The frozen model that the drafter will serve."""

    model: Annotated[NameOrFolder, Resume.SAME_TARGET, DECIDES_RESPONSES]
    """The target's Hugging Face Hub name, or a folder or [URL](object-stores.md) with its config,
    tokenizer and safetensors weights. It may be [quantised, or a LoRA adapter](targets.md)."""
    revision: Annotated[str | None, Field(min_length=1), Resume.SAME_TARGET] = None
    """The branch, tag or commit of a target on the Hub. Default: its main branch."""
    precision: Precision | None = None
    """Precision of its forward pass. Default: `fp32` if `train.precision` is `fp32`, else
    `bf16`."""
    image_args: Annotated[dict[str, JsonValue] | None, Resume.SAME_ROWS, DECIDES_RESPONSES] = None
    """What the server will give the target's [image processor](images.md#sizes), as in vLLM's
    `--mm-processor-kwargs`."""
    trust_remote_code: Annotated[bool, Resume.FREE] = False
    """Run the Python code that comes with the model."""
    check_responses: Annotated[bool, Resume.FREE] = True
    """Before training, warn if the responses in a few rows are not what the target itself would
    write."""
    random_weights: Annotated[bool, DECIDES_RESPONSES] = False
    """Give the target random weights, so that none are downloaded. For trials of speed and memory
    only."""


class DrafterConfig(Section):
    """The drafter. A size that is not given follows `init_from` if there is one, else the default
    named here."""

    variant: Variant = Field(
        default="dflash",
        description="The drafter's architecture. Every serving engine loads `dflash`; the others "
        "are built for a higher accepted length. "
        f"One of {', '.join(f'`{name}`' for name in VARIANTS)}.",
    )
    init_from: Annotated[NameOrFolder | None, Resume.FREE] = None
    """Folder, URL or Hub name of a drafter to start from, in DFlash's standard format or that of
    vLLM's speculators library."""
    num_layers: SmallSize | None = None
    """The drafter's transformer layers. Default: 5."""
    block_size: int | None = Field(default=None, ge=2, le=1024)
    """Slots in a block, the anchor's included. A round drafts one token fewer, or this many in
    `dspark`. Default: 16."""
    target_layer_ids: tuple[int, ...] | None = None
    """The target layers to tap, counted from 0 and ascending; the drafter reads their outputs. The
    last layer cannot be tapped. Default: five, evenly spaced from 1 to the third from last."""
    mask_token_id: NonNegativeInt | None = None
    """The token that fills a block's slots after the anchor. Text must never hold it. Default: a
    token of the target that neither the data nor the chat template uses."""
    intermediate_size: Size | None = None
    """Width of each drafter layer's MLP. Default: the target's; three times the hidden size if the
    target is a mixture of experts."""
    num_heads: SmallSize | None = None
    """Attention heads for queries in each drafter layer; a multiple of `num_kv_heads`. Default: the
    target's."""
    num_kv_heads: SmallSize | None = None
    """Attention heads for keys and values in each drafter layer. Default: the target's."""
    head_dim: int | None = Field(default=None, gt=0, le=4096, multiple_of=2)
    """Width of one attention head; an even number. Default: the target's."""
    sliding_window: Tokens | Literal["auto"] | None = "auto"
    """In the `sliding_layers`, a slot attends only to tokens fewer than this many positions away.
    At least `block_size`. `auto` is [the largest that the data fills](recipes.md#the-window), and
    `null` means no limit."""
    sliding_layers: tuple[NonNegativeInt, ...] | None = None
    """The drafter layers, counted from 0, that `sliding_window` limits. Default: all, if there is a
    window."""
    conv_kernel_size: SmallSize | None = None
    """`dflash2` and `lilicorr` mix each slot with those before it in its block, by convolutions
    that span this many slots. Default: 2."""
    conv_group_size: Size | None = None
    """Those convolutions' weights are adjusted for each slot; this many channels share one
    adjustment. It must divide the target's hidden size. Default: 16."""
    selector_rank: Size | None = None
    """`dflash2` has a selector, which rescores a slot's likeliest tokens given the token before.
    This is the width of its token embeddings. Default: 256."""
    selector_top_k: Size | None = None
    """How many of a slot's likeliest tokens the selector of `dflash2` chooses among. Default:
    16."""
    markov_rank: Size | None = None
    """`dspark` corrects a slot's logits given the token before. This is the width of its embedding
    of that token. Default: 256."""
    lilicorr_candidate_topk: SmallSize | None = None
    """`lilicorr` has a head that chooses among this many of each slot's likeliest tokens: 1, 2, 4,
    8 or 16. Default: 8."""
    lilicorr_hidden_size: Size | None = None
    """Width of that head's layers. Default: 1,024."""
    lilicorr_factor_dim: Size | None = None
    """Width of the vectors whose cosines are that head's scores. Default: 1,024."""
    lilicorr_num_layers: SmallSize | None = None
    """That head's transformer layers. Default: 2."""
    lilicorr_num_heads: SmallSize | None = None
    """Attention heads in each of those layers; a divisor of `lilicorr_hidden_size`. Default: 8."""
    variant_sizes: dict[str, Size] = Field(default_factory=dict)
    """The sizes, by name, of a [variant that you add](variants.md). Default: those in the variant's
    file."""


class LossConfig(Section):
    """The training signal. With none of `ce`, `kl` and `tv` given, it is `ce: 0.5, kl: 4`, or
    `ce: 1` with `recipe: paper`; for `dspark`, `ce: 0.1, tv: 1.8`. Once one is given, the others
    are 0."""

    ce: Annotated[Weight | None, Tuned()] = None
    """Weight of the cross-entropy with each slot's label; see `labels`."""
    kl: Annotated[Weight | None, Tuned()] = None
    """Weight of the KL divergence from the target's next-token distribution."""
    tv: Weight | None = None
    """Weight of the total variation (half the L1 distance) from the target's next-token
    distribution."""
    features: Annotated[Weight, Tuned()] = 0.0
    """Weight of a term in which each slot also predicts the last tapped layer's state, through a
    matrix that is not exported. Use it with `train.scale_features`."""
    selector_soft: Annotated[float, Tuned()] = Field(default=0.0, ge=0, le=1)
    """The share of the loss of `dflash2`'s selector, or of `lilicorr`'s head, that has the target's
    probabilities in place of the label. It needs `kl` or `tv`."""
    labels: Annotated[Literal["data", "target"], Tuned()] = "data"
    """The token that a slot learns to predict: the one in the `data`, or the `target`'s greedy
    choice there."""
    top_k: Annotated[PositiveInt, Tuned()] = 32
    """`kl` and `tv` compare this many of the target's likeliest tokens, and lump the rest
    together."""
    weights: Annotated[Literal["decay", "dpace"], Tuned("dpace")] = "decay"
    """How a block's slots are weighted, since late ones are rarely accepted: `decay` falls
    exponentially along the block; `dpace` (D-PACE) follows the drafter's own chance of getting that
    far."""
    gamma: PositiveFloat | None = None
    """`decay` falls by a factor of e over this many slots. Default: 7, 5 and 4 for blocks of 16, 10
    and 8, and in line with those for others."""
    slot_sampling: Annotated[bool, Tuned(False)] = True
    """Compute the loss on a random half of the slots, weighted to be unbiased. Faster, but
    noisier. For `lilicorr`, which needs every slot, the default is false."""

    @model_validator(mode="after")
    def _some_term_counts(self) -> Self:
        given = [weight for weight in (self.ce, self.kl, self.tv) if weight is not None]
        if given and not any(given):
            raise ValueError("every term has weight 0; set loss.ce, loss.kl or loss.tv above 0")
        return self

    @property
    def teacher_width(self) -> int:
        """How many of the likeliest tokens of the target (the *teacher*) the loss needs per
        position."""
        if self.kl or self.tv:
            return self.top_k
        return 1 if self.labels == "target" else 0


class ResolvedLoss(LossConfig):
    """The ``loss`` section with its defaults filled in."""

    ce: float
    kl: float
    tv: float
    gamma: float
