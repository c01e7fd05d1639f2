"""The drafter that ``init`` proposes: its variant and its sizes."""

import math
from collections.abc import Iterator

from ds_dflash.config.models import DrafterConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.exports.engines import can_serve
from ds_dflash.exports.files import read_shape
from ds_dflash.planning.data_stats import DataStats
from ds_dflash.scaffold.config_file import Suggestion
from ds_dflash.target.facts import TargetFacts
from ds_dflash.target.model import Target

# docs/recipes.md has the reasons for these.
_MUCH_DATA_TOKENS = 50_000_000
_MANY_REQUESTS = 32
_FEWEST_LAYERS = 3
_MOST_LAYERS = 5
_TARGET_LAYERS_FOR_EACH = 6
_SHORT_BLOCK = 8
_LONG_BLOCK = 16
_SMALL_TARGET_PARAMETERS = 2 * 10**9
_TAPS = 9
_HEAD_DIM = 128
_FEWEST_KV_HEADS = 8
_WIDEST_MLP = 4096


def has_no_server(family: str) -> bool:
    return set(can_serve(family).values()) == {False}


def suggest_drafter(init_from: str | None, target: Target, on_cpu: bool) -> Iterator[Suggestion]:
    """What does not depend on the data."""
    if init_from:
        comment = "that of init_from, which also gives the sizes"
        yield Suggestion("drafter.variant", read_shape(init_from).variant, comment)
    elif on_cpu:
        yield Suggestion(
            "drafter.num_layers", 1, "more would take longer to train, and to draft with"
        )
        yield Suggestion(
            "drafter.block_size", _SHORT_BLOCK, "a small drafter seldom gets further ahead"
        )
        last_layer = target.facts.num_layers // 4
        layers = sorted({round(last_layer * thirds / 3) for thirds in (1, 2, 3)})
        comment = "early ones, as training runs the target only that far"
        yield Suggestion("drafter.target_layer_ids", layers, comment)
    elif has_no_server(target.facts.model_type):
        comment = "transformers serves no other; `dflash2` accepts more tokens in llama.cpp"
        yield Suggestion("drafter.variant", "dflash", comment)
    else:
        yield Suggestion(
            "drafter.variant",
            "dflash2",
            "accepts more tokens in vLLM, SGLang and llama.cpp; transformers serves only `dflash`",
        )


def is_small(facts: TargetFacts) -> bool:
    """Whether a target is no larger than those with which the small-target settings were tried."""
    return sum(facts.layer_parameters) < _SMALL_TARGET_PARAMETERS


def suggest_sizes(asked: RunConfig, facts: TargetFacts, stats: DataStats) -> Iterator[Suggestion]:
    """The sizes of a new drafter for GPUs."""
    target_layers = facts.num_layers
    tokens = stats.train_response_tokens
    amount = f"an estimated {float(f'{tokens:.2g}'):,.0f} response tokens"
    if tokens < _MUCH_DATA_TOKENS:
        layers = _FEWEST_LAYERS
        layers_comment = f"more add little with {amount}"
        block = _SHORT_BLOCK
        block_comment = "longer drafts pay only with much more data"
    else:
        layers = min(max(target_layers // _TARGET_LAYERS_FOR_EACH, _FEWEST_LAYERS), _MOST_LAYERS)
        layers_comment = f"for {amount}, and a target of {target_layers} layers"
        block = _LONG_BLOCK
        block_comment = f"{_SHORT_BLOCK} is enough from {_MANY_REQUESTS} requests at a time"
        if min(asked.proof.batch_sizes or [1]) >= _MANY_REQUESTS:
            block = _SHORT_BLOCK
            block_comment = "longer drafts do not pay for the requests in proof.batch_sizes"
    # The user's choice of layers with a window goes by their number.
    if asked.drafter.sliding_layers is None:
        yield Suggestion("drafter.num_layers", layers, layers_comment)
    yield Suggestion("drafter.block_size", block, block_comment)
    if tokens < _MUCH_DATA_TOKENS and is_small(facts):
        yield from suggest_taps_and_widths(asked.drafter, facts)


def suggest_taps_and_widths(asked: DrafterConfig, facts: TargetFacts) -> Iterator[Suggestion]:
    """The tapped layers and the widths, for a small target and little data."""
    last_tap = max(facts.num_layers - 2, 0)
    taps = sorted({round(index * last_tap / (_TAPS - 1)) for index in range(_TAPS)})
    comment = "the layers that the drafter reads; nine did better than five for a 135M target"
    yield Suggestion("drafter.target_layer_ids", taps, comment)
    if facts.intermediate_size > _WIDEST_MLP:
        comment = "narrower than the target's, which makes steps and drafts faster"
        yield Suggestion("drafter.intermediate_size", _WIDEST_MLP, comment)
    # These three only make sense together.
    heads_are_free = not (asked.num_heads or asked.num_kv_heads or asked.head_dim)
    if heads_are_free and facts.has_plain_attention and facts.head_dim < _HEAD_DIM:
        yield from _suggest_heads(facts)


def _suggest_heads(facts: TargetFacts) -> Iterator[Suggestion]:
    target_kv_width = facts.num_kv_heads * facts.head_dim
    # vLLM gives all layers pages of one size, which wastes none if theirs divide one another.
    kv_heads = _round_up(_FEWEST_KV_HEADS, math.lcm(target_kv_width, _HEAD_DIM) // _HEAD_DIM)
    heads = _round_up(facts.num_heads * facts.head_dim / _HEAD_DIM, kv_heads)
    comment = f"the target's is {facts.head_dim}; wider heads did better for a 135M target"
    yield Suggestion("drafter.head_dim", _HEAD_DIM, comment)
    yield Suggestion("drafter.num_heads", heads, "together at least as wide as the target's")
    ratio = kv_heads * _HEAD_DIM // target_kv_width
    comment = "each layer then caches as much as one of the target's"
    if ratio > 1:
        comment = (
            f"within the window, vLLM then needs up to {ratio + 1} times the target's KV cache; "
            "if that is scarce, delete these three lines"
        )
    yield Suggestion("drafter.num_kv_heads", kv_heads, comment)


def _round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
