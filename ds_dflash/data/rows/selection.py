"""Which conversations are held out, and how often each of the others occurs in an epoch.

Conversations that share a prompt are a *group*. Groups are held out whole, so that no held-out
prompt is trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.hashes import shuffled
from ds_dflash.data.rows.packing import SegmentTable, plan_rows
from ds_dflash.data.rows.requests import Grouping, Indices, RequestStore, group_requests
from ds_dflash.data.tokens.source_report import most_is_lost
from ds_dflash.errors import UserError

_LARGE_SHARE = 0.25
"""A group with more than this share of the tokens is held out only if there is no smaller one."""


@dataclass(frozen=True)
class Selection:
    """The segments of all conversations, and what becomes of each conversation."""

    segments: SegmentTable
    copies: NDArray[np.int32]
    """For each conversation, how often it occurs in an epoch."""
    held_out: Indices
    """For each conversation, its group's position in a seeded order of held-out groups, or -1."""
    duplicates: int = 0
    """How many records repeat an earlier one."""
    in_eval_too: int = 0
    """How many conversations training loses because ``data.eval`` has requests of them."""
    shares_eval_prompt: int = 0
    """How many others it loses, for a prompt in common with ``data.eval``."""


def select(
    store: RequestStore,
    record_counts: Sequence[int],
    config: DataConfig,
    reserved: NDArray[np.bool_] | None = None,
) -> Selection:
    """Split the requests into training and held-out data.

    ``record_counts`` has the number of records in each training source and then, if it is given, in
    ``data.eval``. ``reserved`` flags the records that were set aside before prompts were written
    from the others. If it is given, those are held out in place of a share.
    """
    grouping = group_requests(store)
    records = store.requests["record"]
    source = np.cumsum(record_counts).searchsorted(records, side="right")
    from_eval = source == len(config.sources)
    groups = grouping.group.max() + 1
    # A fixed opening, such as a few-shot example, is context for many conversations, so training
    # would see it even if it were held out.
    may_be_held = ~_mask_of(grouping.group[grouping.opening & ~from_eval], groups)
    in_eval_group = may_be_held & _mask_of(grouping.group[from_eval], groups)
    lost = in_eval_group[grouping.group] & ~from_eval
    _require_training_data(grouping, ~from_eval, lost, config)

    # A group that is held out for data.eval keeps only its requests from data.eval. Any other
    # group keeps only its requests from the training sources.
    on_its_side = in_eval_group[grouping.group] == from_eval
    wanted = _mask_of(grouping.original[on_its_side], len(records))
    segments = SegmentTable(store, grouping, wanted, config)
    group_of = np.zeros(len(segments.sizes), np.int64)
    group_of[grouping.conversation] = grouping.group

    # A group's key comes from its content, so the split does not depend on the records' order.
    hashes = np.asarray(store.record_hashes)[records]
    keys = np.full(groups, hashes.max())
    np.minimum.at(keys, grouping.group, hashes)
    sizes = np.bincount(group_of, segments.sizes).astype(np.int64)
    order = shuffled(keys, config.split_seed, "hold out")
    order = order[may_be_held[order] & (sizes[order] > 0)]
    if config.eval is not None:
        chosen = order[in_eval_group[order]]
    elif reserved is not None:
        has_other_records = _mask_of(grouping.group[~reserved[records]], groups)
        chosen = order[~has_other_records[order]]
    else:
        chosen = _by_share(order, sizes, config)
    held_out = hold_out(segments, group_of, chosen, config)

    trained = (segments.sizes > 0) & (held_out < 0) & ~in_eval_group[group_of]
    source_of = _heaviest_sources(
        grouping.conversation[~from_eval], source[~from_eval], len(trained), config
    )
    duplicates = sum(
        _duplicates(grouping.original[side], records[side]) for side in (from_eval, ~from_eval)
    )
    in_eval = np.isin(np.unique(grouping.conversation[lost]), grouping.conversation[from_eval])
    return Selection(
        segments,
        copies_by_weight(source_of, trained, config),
        held_out,
        duplicates,
        in_eval_too=int(in_eval.sum()),
        shares_eval_prompt=int((~in_eval).sum()),
    )


def hold_out(
    segments: SegmentTable, group_of: Indices, chosen: Indices, config: DataConfig
) -> Indices:
    """Hold out as many of the ``chosen`` groups as fit ``data.max_eval_rows``, and at least one.

    ``group_of`` has each conversation's group. Returns, for each conversation, its group's position
    in ``chosen``, or -1 if it is not held out.
    """
    sizes = np.bincount(group_of, segments.sizes)
    fitting = np.searchsorted(
        sizes[chosen].cumsum(), config.max_eval_rows * config.row_tokens, side="right"
    )
    chosen = chosen[: max(1, int(fitting))]
    while True:
        positions = np.full(len(sizes), -1)
        positions[chosen] = np.arange(len(chosen))
        held_out = positions[group_of]
        plan = plan_rows(segments, (held_out >= 0).astype(np.int32), config)
        rows = sum(map(segments.passes, plan))
        if rows <= config.max_eval_rows or len(chosen) == 1:
            return held_out
        chosen = chosen[: max(1, len(chosen) * config.max_eval_rows // rows)]


def copies_by_weight(
    source_of: Indices, trained: NDArray[np.bool_], config: DataConfig
) -> NDArray[np.int32]:
    """For each conversation, return how often its source's weight puts it into an epoch."""
    copies = np.zeros(len(trained), np.int32)
    for number, source in enumerate(config.sources):
        own = np.flatnonzero(source_of == number)
        positions = np.flatnonzero(trained[own])
        whole, fraction = divmod(source.weight, 1)
        copies[own[positions]] = whole
        if fraction:
            # However small a source's weight, one of its conversations is trained.
            least = 0 if whole else 1
            extra = max(round(fraction * len(positions)), least)
            drawn = shuffled(positions, config.split_seed, "weigh")[:extra]
            copies[own[positions[drawn]]] += 1
    return copies


def _by_share(order: Indices, sizes: Indices, config: DataConfig) -> Indices:
    """Return the first groups in this order, up to ``data.eval_share`` of the tokens."""
    if config.eval_share == 0 or len(order) < 2:
        return order[:0]
    total = sizes.sum()
    # Large groups go to the end, from the smallest.
    large = np.where(sizes > _LARGE_SHARE * total, sizes, 0)
    order = order[np.argsort(large[order], kind="stable")]
    count = np.searchsorted(sizes[order].cumsum(), config.eval_share * total, side="right")
    return order[: np.clip(count, 1, len(order) - 1)]


def _heaviest_sources(
    conversation: Indices, source: Indices, count: int, config: DataConfig
) -> Indices:
    """For each conversation, return the source of highest weight with a request of it, or -1."""
    source_of = np.full(count, -1)
    heaviest_first = np.argsort([-each.weight for each in config.sources], kind="stable")
    for number in heaviest_first[::-1]:
        source_of[conversation[source == number]] = number
    return source_of


def _require_training_data(
    grouping: Grouping, offered: NDArray[np.bool_], lost: NDArray[np.bool_], config: DataConfig
) -> None:
    """Refuse a ``data.eval`` that takes most requests away from training.

    ``offered`` flags the requests of the training sources, and ``lost`` those of them it takes.
    """
    total = len(np.unique(grouping.original[offered]))
    count = len(np.unique(grouping.original[lost]))
    if count == total:
        raise UserError(
            "Every conversation of data.train is in data.eval too, or has a prompt in common with "
            "it. Unset data.eval, or give it other data."
        )
    if most_is_lost(count, total, config.max_bad_share):
        raise UserError(
            f"{count:,} of the {total:,} requests of data.train would be left out, as data.eval "
            "has their prompts or other requests of their conversations. Unset data.eval, or give "
            "it other conversations."
        )


def _duplicates(original: Indices, records: NDArray[np.integer]) -> int:
    """Count the records all of whose requests are in earlier records too."""
    firsts = np.unique(original, return_index=True)[1]
    return len(np.unique(records)) - len(np.unique(records[firsts]))


def _mask_of(numbers: Indices, count: int) -> NDArray[np.bool_]:
    """For each number below ``count``, return whether it is among ``numbers``."""
    return np.bincount(numbers, minlength=count) > 0
