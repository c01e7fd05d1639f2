"""For a run that an earlier release began: its rows, if the data cache has lost them, and what in them is unseen.

Those releases took each record for a conversation of its own, supervised all its answers, and took templated text
as it stood. The run's fingerprint says whether the result is what it began with.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import Conversation
from ds_dflash.data.rows.build import Rules
from ds_dflash.data.rows.grouping import Grouping
from ds_dflash.data.rows.hashes import shuffled
from ds_dflash.data.rows.held_out import Use, prompts_in
from ds_dflash.data.rows.last_answers import LastAnswers
from ds_dflash.data.rows.merging import SegmentTable
from ds_dflash.data.rows.requests import Kin, Spool
from ds_dflash.data.rows.selection import Selection, hold_out, weigh
from ds_dflash.data.rows.store import Rows
from ds_dflash.errors import UserError


def uses_of_held_out(train: Rows, held_out: Rows) -> list[list[Use]]:
    """A segment is of no use if one of its prompts is trained on."""
    unseen = {prompt.tobytes() for row in held_out for _, prompt in prompts_in(row)}
    for row in train:
        unseen.difference_update(prompt.tobytes() for _, prompt in prompts_in(row))
    uses = []
    for row in held_out:
        seen = {segment for segment, prompt in prompts_in(row) if prompt.tobytes() not in unseen}
        segments = np.count_nonzero(row.positions[: row.supervised.nonzero()[0][-1]] == 0)
        uses.append(
            [Use.NONE if segment in seen else Use.VALIDATION for segment in range(segments)]
        )
    return uses


def _place(_: LastAnswers, record: Conversation) -> tuple[Conversation, Kin]:
    messages = [
        {key: value for key, value in message.items() if key != "stopped"}
        for message in record.messages
    ]
    return replace(record, messages=messages, history=0, rejected=False), Kin()


def _select(spool: Spool, inputs: Sequence[int], config: DataConfig) -> Selection:
    records, conversation = np.unique(spool.requests["record"], return_inverse=True)
    count = len(conversation)
    alone = Grouping(
        np.arange(count),
        spool.earlier_in_segment(),
        conversation,
        conversation,
        np.zeros(count, bool),
    )
    segments = SegmentTable(spool, alone, np.ones(count, bool))
    keys = np.asarray(spool.record_hashes)[records]
    source = np.cumsum(inputs).searchsorted(records, side="right")

    candidates = (
        np.arange(len(keys))
        if config.eval is None
        else np.flatnonzero(source == len(config.sources))
    )
    order = candidates[shuffled(keys[candidates], config.split_seed, "hold out")]
    # In this order equal records are neighbours. One of them was held out, and all counted against the share.
    firsts = np.flatnonzero(np.append(True, np.diff(keys[order]) != 0))
    chosen = order[firsts]
    if config.eval is None:
        lost = np.add.reduceat(segments.sizes[order], firsts).cumsum()
        wanted = max(1, int(np.searchsorted(lost, config.eval_share * lost[-1], side="right")))
        chosen = chosen[: wanted if config.eval_share and len(firsts) > 1 else 0]
    held_out = hold_out(segments, np.arange(len(keys)), chosen, config)
    copies = weigh(source, ~np.isin(keys, keys[held_out >= 0]), config)
    if not copies.any():
        raise UserError("Every conversation of data.train is in data.eval too.")
    return Selection(segments, copies, held_out)


RULES = Rules(_place, _select, as_chat=lambda _, record: record)
