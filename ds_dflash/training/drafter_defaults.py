"""From the ``drafter`` and ``loss`` sections, with their gaps, to the drafter that will be trained."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ds_dflash.config.models import VARIANTS, DrafterConfig, LossConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import default_gamma
from ds_dflash.drafter.variants import variant_class
from ds_dflash.errors import UserError
from ds_dflash.exports.served_files import read_shape
from ds_dflash.kernels import fp8
from ds_dflash.target.facts import TargetFacts

_FREE_IN_WARM_START = ("variant", "block_size", "sliding_window", "sliding_layers")
_NOT_INHERITED = {
    "num_target_layers",
    "embedding_scale",
    "causal_layers",
    "logit_multiplier",
    "logit_softcap",
}
_INHERITED_WITHOUT_A_KEY = {"rope_parameters", "max_positions", "rms_norm_eps", "attention_bias"}
_PLACEHOLDER = re.compile(r"(reserved|unused|dummy|place.?holder)\D*\d+\W*$", re.IGNORECASE)
UNCHOSEN = -1
"""The mask token of a shape, until the data has been read."""


def resolve_shape(config: RunConfig, facts: TargetFacts) -> DrafterShape:
    """Fill in the drafter's sizes and check them against the target."""
    shape = unchecked_shape(config, facts)
    if faults := [*_faults(shape, config, facts), *variant_class(shape.variant)(shape).faults()]:
        raise UserError("\n".join(faults))
    return shape


def unchecked_shape(config: RunConfig, facts: TargetFacts) -> DrafterShape:
    """The sizes as given, else as inherited, else their defaults."""
    wanted, variant = config.drafter, variant_class(config.drafter.variant)
    given = _given(wanted)
    fields = _defaults(facts, config.train.precision != "fp32") | variant.default_sizes
    if wanted.init_from is not None:
        fields |= _inherit(read_shape(wanted.init_from), wanted, given, facts)
    fields |= given
    if (
        fields.get("sliding_window")
        and wanted.sliding_layers is None
        and not fields.get("sliding_layers")
    ):
        fields["sliding_layers"] = tuple(range(fields["num_layers"]))
    return DrafterShape.model_validate(fields | {"sample_from_anchor": variant.sample_from_anchor})


def as_begun(shape: DrafterShape, saved: DrafterShape) -> DrafterShape:
    """What a stopped run chose or inherited stays, whatever has since become of the tokenizer or ``init_from``."""
    kept = saved.model_dump(include=_INHERITED_WITHOUT_A_KEY)
    if shape.mask_token_id == UNCHOSEN:
        kept["mask_token_id"] = saved.mask_token_id
    return shape.model_copy(update=kept)


def with_tokens(
    shape: DrafterShape,
    tokenizer: Any,
    in_data: Callable[[int], bool],
    inherited: bool,
    template: object = None,
) -> DrafterShape:
    """Add the tokenizer's special ids, and choose or check the mask token. ``template`` is the one to serve with."""
    special = {
        name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    taken, mask = {*special.values(), tokenizer.unk_token_id}, shape.mask_token_id
    if mask == UNCHOSEN:
        options = _mask_options(
            tokenizer, shape.vocab_size, f"{tokenizer.chat_template} {template}"
        )
        free = (
            id_
            for id_ in options
            if id_ not in taken and id_ < shape.vocab_size and not in_data(id_)
        )
        if (mask := next(free, UNCHOSEN)) == UNCHOSEN:
            raise UserError(
                "drafter.mask_token_id: the target's embedding has no spare row and no unused special token, other "
                "than tokens that were added for some use. Set it to a token that served text never holds."
            )
    elif not inherited and (mask in taken or in_data(mask)):
        use = (
            "is the tokenizer's BOS, EOS, padding or unknown token"
            if mask in taken
            else "occurs in the data"
        )
        raise UserError(
            f"drafter.mask_token_id: token {mask} {use}. Remove the key to have an unused one chosen."
        )
    return shape.model_copy(update=special | {"mask_token_id": mask})


def _mask_options(tokenizer: Any, rows: int, templates: str) -> Iterator[int]:
    """Best first. That the data lacks a token does not show that served text will, if it was added for a purpose."""
    added = tokenizer.added_tokens_decoder
    idle = {
        id_: token.content
        for id_, token in added.items()
        if token.special and token.content not in templates
    }
    if tokenizer.mask_token_id in idle:
        yield tokenizer.mask_token_id
    yield from range(max(tokenizer.get_vocab().values()) + 1, rows)
    yield from (id_ for id_ in sorted(idle, reverse=True) if _PLACEHOLDER.search(idle[id_]))
    # These were made with the vocabulary itself. All that is added later comes after it.
    yield from (id_ for id_ in sorted(idle, reverse=True) if id_ < tokenizer.vocab_size)


def warm_start_notes(source: DrafterShape, shape: DrafterShape) -> list[str]:
    """Where training computes another function than the starting drafter did, so that it first has to adapt."""
    differences = {
        "the block's size": source.block_size != shape.block_size,
        "which token each slot predicts": source.sample_from_anchor != shape.sample_from_anchor,
        "attention within a block, which here goes both ways": source.causal_layers
        != shape.causal_layers,
        "the sliding window": (source.sliding_window, source.sliding_layers)
        != (shape.sliding_window, shape.sliding_layers),
        "the embedding's scale": abs(source.embedding_scale / shape.embedding_scale - 1) > 0.01,
        "the scaling of logits": source.logit_multiplier != 1 or source.logit_softcap is not None,
    }
    note = "drafter.init_from differs in {}; it starts below its old quality."
    return [note.format(what) for what, differs in differences.items() if differs]


def resolve_loss(loss: LossConfig, shape: DrafterShape) -> LossConfig:
    """Fill in the variant's terms and the decay."""
    terms = {"ce": loss.ce or 0.0, "kl": loss.kl or 0.0, "tv": loss.tv or 0.0}
    if not any(terms.values()):
        terms |= variant_class(shape.variant).default_loss
    loss = loss.model_copy(update=terms | {"gamma": loss.gamma or default_gamma(shape.block_size)})
    if loss.selector_soft and not (shape.selector_rank and (loss.kl or loss.tv)):
        raise UserError(
            "loss.selector_soft needs drafter.variant=dflash2, and a weight for loss.kl or loss.tv."
        )
    if loss.teacher_width > shape.vocab_size:
        raise UserError(
            f"loss.top_k ({loss.top_k}) must be at most the vocabulary's size, {shape.vocab_size}."
        )
    return loss


def _given(wanted: DrafterConfig) -> dict[str, Any]:
    given = wanted.model_dump(exclude_none=True, exclude={"init_from", "variant_sizes"})
    sizes = variant_class(wanted.variant).default_sizes.keys()
    for other in VARIANTS:
        if stray := sorted(given.keys() & (variant_class(other).default_sizes.keys() - sizes)):
            raise UserError(
                f"drafter.{stray[0]} belongs to drafter.variant={other}; remove it or set the variant."
            )
    keyless = sorted(sizes - DrafterConfig.model_fields.keys())
    if stray := sorted(wanted.variant_sizes.keys() - keyless):
        raise UserError(
            f"drafter.variant_sizes has {stray[0]}, but {wanted.variant} takes {keyless or 'none'} there."
        )
    return given | wanted.variant_sizes


def _defaults(facts: TargetFacts, in_bf16: bool) -> dict[str, Any]:
    followed = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_heads",
        "num_kv_heads",
        "head_dim",
    )
    last = max(facts.num_layers - 3, 0)
    first = min(1, last)
    return {name: getattr(facts, name) for name in (*followed, "rms_norm_eps", "max_positions")} | {
        "num_layers": 5,
        "block_size": 16,
        "mask_token_id": UNCHOSEN,
        "target_layer_ids": tuple(
            sorted({round(first + step * (last - first) / 4) for step in range(5)})
        ),
        "num_target_layers": facts.num_layers,
        "rope_parameters": {"rope_type": "default", "rope_theta": facts.rope_theta},
        # transformers rounds the scale to the model's type, and other engines must be told that same number.
        "embedding_scale": torch.tensor(facts.embedding_scale)
        .to(torch.bfloat16 if in_bf16 else torch.float32)
        .item(),
    }


def _inherit(
    source: DrafterShape, wanted: DrafterConfig, given: dict[str, Any], facts: TargetFacts
) -> dict[str, Any]:
    if source.variant not in ("dflash", wanted.variant):
        raise UserError(
            f"drafter.init_from is a {source.variant} drafter; set drafter.variant={source.variant}."
        )
    if (source.hidden_size, source.vocab_size) != (facts.hidden_size, facts.vocab_size):
        raise UserError(
            f"drafter.init_from was made for a target with hidden size {source.hidden_size} and {source.vocab_size} "
            f"tokens, but this one has {facts.hidden_size} and {facts.vocab_size}."
        )
    fields = source.model_dump(exclude_none=True, exclude=_NOT_INHERITED)
    free = *_FREE_IN_WARM_START, *variant_class(wanted.variant).free_sizes
    for key, value in given.items():
        if key not in free and fields.get(key, value) != value:
            raise UserError(
                f"drafter.{key} is {value}, but drafter.init_from has {fields[key]}. Remove the key."
            )
    return fields


def _faults(shape: DrafterShape, config: RunConfig, facts: TargetFacts) -> Iterator[str]:
    ids, last, window = list(shape.target_layer_ids), facts.num_layers - 2, shape.sliding_window
    if not ids or ids != sorted(set(ids)) or ids[0] < 0 or ids[-1] > last:
        yield (
            f"drafter.target_layer_ids is {ids}; they must ascend without repeats, from 0 to {last} "
            "(engines do not expose the last layer's output)."
        )
    if shape.mask_token_id >= shape.vocab_size:
        yield f"drafter.mask_token_id must be below the vocabulary's size, {shape.vocab_size}."
    if shape.num_heads % shape.num_kv_heads:
        yield f"drafter.num_heads must be a multiple of drafter.num_kv_heads ({shape.num_kv_heads})."
    if shape.sliding_layers and (window is None or max(shape.sliding_layers) >= shape.num_layers):
        yield f"drafter.sliding_layers needs drafter.sliding_window, and layers from 0 to {shape.num_layers - 1}."
    if window is not None and window < shape.block_size:
        yield f"drafter.sliding_window ({window}) must be at least drafter.block_size ({shape.block_size})."
    if config.data.row_tokens <= shape.block_size:
        yield f"data.row_tokens must be above drafter.block_size ({shape.block_size})."
    widths = (
        shape.hidden_size,
        shape.intermediate_size,
        shape.num_kv_heads * shape.head_dim,
        shape.vocab_size,
    )
    if config.train.precision == "fp8" and any(width % fp8.ALIGNMENT for width in widths):
        yield f"train.precision=fp8 needs widths and a vocabulary that are multiples of 16, not {widths}; use bf16."
