"""Which conversations are held out, how often the others occur, and which rows they go to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.rows.grouping import Grouping, Numbers, group_requests
from ds_dflash.data.rows.hashes import shuffled
from ds_dflash.data.rows.merging import SegmentTable
from ds_dflash.data.rows.pack import pack
from ds_dflash.data.rows.requests import Spool
from ds_dflash.data.rows.source_report import most_is_lost
from ds_dflash.errors import UserError

_LARGE_SHARE = 0.25
"""A group with more of the tokens is held out only if there is no smaller one."""


@dataclass(frozen=True)
class Selection:
    segments: SegmentTable
    copies: NDArray[np.int32]
    """For each conversation, how often it occurs in an epoch."""
    held_out: Numbers
    """For each conversation, the place of its group in a seeded order of those that are held out, or -1."""
    duplicates: int = 0
    """Records that repeat an earlier one."""
    in_eval_too: int = 0
    """Conversations that training loses, since ``data.eval`` has requests of them."""
    like_eval: int = 0
    """Others that it loses, for a prompt in common with ``data.eval``."""


def select(spool: Spool, inputs: Sequence[int], config: DataConfig) -> Selection:
    """``inputs`` has the number of records in each training source and then, if given, in ``data.eval``."""
    grouping = group_requests(spool)
    records = spool.requests["record"]
    source = np.cumsum(inputs).searchsorted(records, side="right")
    from_eval = source == len(config.sources)
    groups = grouping.group.max() + 1
    # The context of many conversations holds a fixed opening, so it cannot be unseen.
    may_be_held = ~_among(grouping.group[grouping.opening & ~from_eval], groups)
    given_away = may_be_held & _among(grouping.group[from_eval], groups)
    lost = given_away[grouping.group] & ~from_eval
    _require_training_data(grouping, ~from_eval, lost, config)

    on_its_side = given_away[grouping.group] == from_eval
    segments = SegmentTable(spool, grouping, _among(grouping.original[on_its_side], len(records)))
    group_of = np.zeros(len(segments.sizes), np.int64)
    group_of[grouping.conversation] = grouping.group
    # A group is known by its content, so that the split does not depend on the order of the records.
    hashes = np.asarray(spool.record_hashes)[records]
    keys = np.full(groups, hashes.max())
    np.minimum.at(keys, grouping.group, hashes)
    sizes = np.bincount(group_of, segments.sizes).astype(np.int64)
    order = shuffled(keys, config.split_seed, "hold out")
    order = order[may_be_held[order] & (sizes[order] > 0)]
    chosen = _by_share(order, sizes, config) if config.eval is None else order[given_away[order]]
    held_out = hold_out(segments, group_of, chosen, config)

    trained = (segments.sizes > 0) & (held_out < 0) & ~given_away[group_of]
    source_of = _heaviest_sources(
        grouping.conversation[~from_eval], source[~from_eval], len(trained), config
    )
    duplicates = sum(
        _duplicates(grouping.original[side], records[side]) for side in (from_eval, ~from_eval)
    )
    in_eval = np.isin(np.unique(grouping.conversation[lost]), grouping.conversation[from_eval])
    copies = weigh(source_of, trained, config)
    return Selection(
        segments, copies, held_out, duplicates, int(in_eval.sum()), int((~in_eval).sum())
    )


def plan_rows(
    segments: SegmentTable, copies: NDArray[np.integer], config: DataConfig
) -> Iterator[list[int]]:
    """Rows, as lists of segment numbers, that hold each conversation as often as ``copies`` says."""
    numbers = segments.of(copies)
    numbers = numbers[shuffled(np.arange(len(numbers)), config.split_seed, "mix")]
    for row in pack(segments.lengths[numbers], config.row_tokens):
        yield numbers[row].tolist()


def hold_out(
    segments: SegmentTable, group_of: Numbers, chosen: Numbers, config: DataConfig
) -> Numbers:
    """``Selection.held_out`` for the first of the ``chosen`` groups that fit ``data.max_eval_rows``, at least one."""
    sizes = np.bincount(group_of, segments.sizes)
    fitting = np.searchsorted(
        sizes[chosen].cumsum(), config.max_eval_rows * config.row_tokens, side="right"
    )
    chosen = chosen[: max(1, int(fitting))]
    while True:
        places = np.full(len(sizes), -1)
        places[chosen] = np.arange(len(chosen))
        held_out = places[group_of]
        rows = sum(1 for _ in plan_rows(segments, (held_out >= 0).astype(np.int32), config))
        if rows <= config.max_eval_rows or len(chosen) == 1:
            return held_out
        chosen = chosen[: max(1, len(chosen) * config.max_eval_rows // rows)]


def weigh(source_of: Numbers, trained: NDArray[np.bool_], config: DataConfig) -> NDArray[np.int32]:
    """For each conversation, how often it occurs in an epoch."""
    copies = np.zeros(len(trained), np.int32)
    for number, source in enumerate(config.sources):
        own = np.flatnonzero(source_of == number)
        places = np.flatnonzero(trained[own])
        whole, fraction = divmod(source.weight, 1)
        copies[own[places]] = whole
        if fraction:
            extra = max(round(fraction * len(places)), 0 if whole else 1)
            copies[own[places[shuffled(places, config.split_seed, "weigh")[:extra]]]] += 1
    return copies


def _by_share(order: Numbers, sizes: Numbers, config: DataConfig) -> Numbers:
    """The first groups in this order, up to ``data.eval_share`` of the tokens."""
    if config.eval_share == 0 or len(order) < 2:
        return order[:0]
    total = sizes.sum()
    large = np.where(sizes > _LARGE_SHARE * total, sizes, 0)
    order = order[np.argsort(large[order], kind="stable")]
    count = np.searchsorted(sizes[order].cumsum(), config.eval_share * total, side="right")
    return order[: np.clip(count, 1, len(order) - 1)]


def _heaviest_sources(
    conversation: Numbers, source: Numbers, count: int, config: DataConfig
) -> Numbers:
    """For each conversation, the source of highest weight among those that have a request of it, or -1."""
    source_of = np.full(count, -1)
    for number in np.argsort([-each.weight for each in config.sources], kind="stable")[::-1]:
        source_of[conversation[source == number]] = number
    return source_of


def _require_training_data(
    grouping: Grouping, offered: NDArray[np.bool_], lost: NDArray[np.bool_], config: DataConfig
) -> None:
    total = len(np.unique(grouping.original[offered]))
    count = len(np.unique(grouping.original[lost]))
    if count == total:
        raise UserError(
            "Every conversation of data.train is in data.eval too, or has a prompt in common with it. Unset data.eval, "
            "or give it other data."
        )
    if most_is_lost(count, total, config.max_bad_share):
        raise UserError(
            f"{count:,} of the {total:,} requests of data.train would be left out, as data.eval has their prompts or "
            "other requests of their conversations. Unset data.eval, or give it other conversations."
        )


def _duplicates(original: Numbers, records: NDArray[np.integer]) -> int:
    """How many of the records bring no request that an earlier one lacks."""
    firsts = np.unique(original, return_index=True)[1]
    return len(np.unique(records)) - len(np.unique(records[firsts]))


def _among(numbers: Numbers, count: int) -> NDArray[np.bool_]:
    """For each number below ``count``, whether it occurs."""
    return np.bincount(numbers, minlength=count) > 0
