"""Rows as older releases built them, for a stopped run whose rows the data cache has lost.

Those releases treated each record as a conversation of its own, supervised all its answers, and did
not recover the messages from text that had been through a chat template. They skipped a record
with an image among its parts, and ignored a column of images. The run's fingerprint says whether
the result is what it began with.

This is a migration, but it needs the code that builds rows, which ``migrations.py`` may not import.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, images_in
from ds_dflash.data.hashes import shuffled
from ds_dflash.data.rows.build import BuildPolicy
from ds_dflash.data.rows.held_out import EvalSplit, prompts_in
from ds_dflash.data.rows.packing import SegmentTable
from ds_dflash.data.rows.requests import Grouping, RequestStore
from ds_dflash.data.rows.selection import Selection, copies_by_weight, hold_out
from ds_dflash.data.rows.store import Rows
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.data.tokens.continuations import ContinuationIndex, RecordLinks
from ds_dflash.data.tokens.tokenising import Record, ResolvedSource
from ds_dflash.errors import UserError


def find_eval_splits(train: Rows, held_out: Rows) -> list[list[EvalSplit]]:
    """Return what each held-out segment is for, where the data cache has not stored that.

    A segment is ``SEEN`` if one of its prompts is trained on. All others are for validation.
    """
    unseen = {prompt.tobytes() for row in held_out for _, prompt in prompts_in(row)}
    for row in train:
        unseen.difference_update(prompt.tobytes() for _, prompt in prompts_in(row))
    splits = []
    for row in held_out:
        seen = {segment for segment, prompt in prompts_in(row) if prompt.tobytes() not in unseen}
        segments = np.count_nonzero(row.positions[: row.supervised.nonzero()[0][-1]] == 0)
        splits.append(
            [
                EvalSplit.SEEN if segment in seen else EvalSplit.VALIDATION
                for segment in range(segments)
            ]
        )
    return splits


def without_image_columns(sources: Sequence[ResolvedSource]) -> list[ResolvedSource]:
    """The sources as ``LEGACY_POLICY`` must be given them."""
    return [replace(source, columns={**source.columns, "images": None}) for source in sources]


def _skip_images(_: TemplatedTextParser, record: Record) -> Record:
    if isinstance(record, Conversation) and images_in(record.messages):
        return BadRecord(record.location, "it has an image, and the run began without such records")
    return record


def _link(_: ContinuationIndex, record: Conversation) -> tuple[Conversation, RecordLinks]:
    """Treat the record as continuing no other, and drop the labels that older releases ignored.

    Those say that an answer was cut off (``stopped``), came with a logged request (``history``) or
    is a bad example (``rejected``).
    """
    messages = [
        {key: value for key, value in message.items() if key != "stopped"}
        for message in record.messages
    ]
    return replace(record, messages=messages, history=0, rejected=False), RecordLinks()


def _select(store: RequestStore, record_counts: Sequence[int], config: DataConfig) -> Selection:
    """Choose the held-out records one by one, with no grouping."""
    records, conversation = np.unique(store.requests["record"], return_inverse=True)
    count = len(conversation)
    alone = Grouping(
        original=np.arange(count),
        prefix=store.earlier_in_segment(),
        conversation=conversation,
        group=conversation,
        opening=np.zeros(count, bool),
    )
    segments = SegmentTable(store, alone, np.ones(count, bool), config)
    keys = np.asarray(store.record_hashes)[records]
    source = np.cumsum(record_counts).searchsorted(records, side="right")

    if config.eval is None:
        candidates = np.arange(len(keys))
    else:
        candidates = np.flatnonzero(source == len(config.sources))
    order = candidates[shuffled(keys[candidates], config.split_seed, "hold out")]
    # In this order equal records are neighbours. Older releases held out one of them, and counted
    # the tokens of all of them against data.eval_share.
    firsts = np.flatnonzero(np.append(True, np.diff(keys[order]) != 0))
    chosen = order[firsts]
    if config.eval is None:
        lost = np.add.reduceat(segments.sizes[order], firsts).cumsum()
        wanted = max(1, int(np.searchsorted(lost, config.eval_share * lost[-1], side="right")))
        if not config.eval_share or len(firsts) < 2:
            wanted = 0
        chosen = chosen[:wanted]
    held_out = hold_out(segments, np.arange(len(keys)), chosen, config)
    copies = copies_by_weight(source, ~np.isin(keys, keys[held_out >= 0]), config)
    if not copies.any():
        raise UserError("Every conversation of data.train is in data.eval too.")
    return Selection(segments, copies, held_out)


LEGACY_POLICY = BuildPolicy(as_chat=_skip_images, link=_link, select=_select)
