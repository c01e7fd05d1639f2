"""The user's prompts, divided into examples for the target to imitate and those to hold out.

The division is made before any response exists, from the user's turns alone. So the
phase that writes prompts and the packing of rows both arrive at it, and nothing is stored.

A conversation's *subject* is its first user turn, or the first after a fixed opening such as a
few-shot example. Conversations with the same subject are on the same side.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ds_dflash.config.data import DataConfig, Source
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message, images_in
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.sources import Part, resolve
from ds_dflash.data.hashes import shuffled
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.errors import UserError

_ENOUGH_HELD_OUT = 400
"""The proof decodes 200 prompts by default, and validation may take half of the held-out ones."""
_MAX_HELD_OUT_SHARE = 0.2
"""Reaching that number may cost this share of the real prompts."""
_MAX_EXAMPLES = 20_000
_MAX_BRANCHES = 8
"""Turns are a fixed opening if more than this many different ones follow them."""

TurnHashes = tuple[int, ...]


@dataclass(frozen=True)
class Example:
    """What a written prompt takes over from a real conversation."""

    system: list[Message]
    """The system messages with which it begins."""
    turns: list[str]
    """The user's turns, from the subject on."""
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]


def turn_hash(text: str) -> int:
    """Hash a user's turn. Turns that differ only in case and spacing count as the same."""
    plain = " ".join(text.casefold().split())
    return xxhash.xxh3_64_intdigest(plain.encode(errors="surrogatepass"))


class RealPrompts:
    """Making one reads ``data.prompts``, ``data.train`` and ``data.eval``."""

    def __init__(self, data: DataConfig, tokenizer: Any) -> None:
        self._data = data
        self._templated = TemplatedTextParser(tokenizer, data)
        self._trained: set[TurnHashes] = set()
        self._without_images: set[TurnHashes] = set()
        for record in self._for_training():
            hashes = _turn_hashes(record)
            self._trained.add(hashes)
            if not images_in(record.messages):
                self._without_images.add(hashes)
        self._evaluated: set[TurnHashes] = set()
        if data.eval:
            records = self._read(Source(path=data.eval), prompts_only=True)
            self._evaluated = set(map(_turn_hashes, records))
        self._openings = _fixed_openings(self._trained | self._evaluated)
        self._held_turns = {turn for turns in self._held_out() for turn in self._own(turns)}

    @cached_property
    def turns(self) -> set[int]:
        """The hash of every real user turn, held out or not."""
        return {turn for turns in self._trained | self._evaluated for turn in turns}

    @property
    def has_images(self) -> bool:
        return self._trained != self._without_images

    def is_held_out(self, record: Conversation | BadRecord) -> bool:
        """Whether a record, with or without its responses, is kept from being an example."""
        record = self._templated.as_chat(record)
        if isinstance(record, BadRecord):
            return False
        return self._own(_turn_hashes(record))[0] in self._held_turns

    def examples(self) -> list[Example]:
        """One example for each subject that is not held out, in a seeded order.

        A chat with images is none: the target writes only text, which would ask about no image.
        Real data that has no example is a ``UserError``.
        """
        usable = {self._own(turns)[0] for turns in self._without_images} - self._held_turns
        allowed = [subject for subject in self._subjects_in_order() if subject in usable]
        found: dict[int, Example | None] = dict.fromkeys(allowed[:_MAX_EXAMPLES])
        for record in self._for_training():
            hashes = self._own(_turn_hashes(record))
            if hashes[0] not in found or images_in(record.messages):
                continue
            texts = _user_turns(record)[-len(hashes) :]
            turns = [text for text in texts if turn_hash(text) not in self._held_turns]
            earlier = found[hashes[0]]
            # A log has a record for each turn of a conversation, and the last has them all.
            is_longer = len(turns) > (len(earlier.turns) if earlier else 0)
            if is_longer and turns[0].strip():
                found[hashes[0]] = Example(
                    _system_messages(record), turns, record.tools, record.template_args
                )
        examples = [example for example in found.values() if example]
        if self._data.has_real_data and not examples:
            raise UserError(
                "data.synthetic_prompts: data.prompts and data.train have no user turn to write "
                "more like. Held-out ones do not count, nor do chats with images, as the target "
                "writes only text. Add prompts of text alone, or remove the key."
            )
        return examples

    def _held_out(self) -> Collection[TurnHashes]:
        if self._data.eval:
            return self._evaluated
        subjects = self._subjects_in_order()
        held = set(subjects[: held_out_count(len(subjects), self._data.eval_share)])
        return [turns for turns in self._trained if self._own(turns)[0] in held]

    def _subjects_in_order(self) -> list[int]:
        subjects = np.array(sorted({self._own(turns)[0] for turns in self._trained}), np.uint64)
        return subjects[shuffled(subjects, self._data.split_seed, "examples")].tolist()

    def _own(self, turns: TurnHashes) -> TurnHashes:
        """The turns from the subject on."""
        if not self._openings:
            return turns
        lengths = (length for length in range(1, len(turns)) if turns[:length] in self._openings)
        return turns[max(lengths, default=0) :]

    def _for_training(self) -> Iterator[Conversation]:
        if self._data.prompts:
            yield from self._read(Source(path=self._data.prompts), prompts_only=True)
        for source in self._data.sources:
            yield from self._read(source, prompts_only=False)

    def _read(self, source: Source, prompts_only: bool) -> Iterator[Conversation]:
        """The usable records. The others are reported where they are answered or trained on."""
        for record in SourceReader(resolve(source.path), self._data, source.columns, prompts_only):
            record = self._templated.as_chat(record)
            if isinstance(record, Conversation):
                yield record


def example_parts(data: DataConfig) -> list[Part]:
    """The files that the examples come from."""
    paths = [data.prompts, *(source.path for source in data.sources)]
    return [part for path in paths if path for part in resolve(path)]


def held_out_count(prompts: int, eval_share: float) -> int:
    """How many of the real ``prompts`` are kept from being examples, without ``data.eval``."""
    if not eval_share or prompts < 2:
        return 0
    for_the_proof = min(_ENOUGH_HELD_OUT, _MAX_HELD_OUT_SHARE * prompts)
    return max(int(for_the_proof), int(eval_share * prompts), 1)


def _user_turns(record: Conversation) -> list[str]:
    messages = record.messages or record.readable_copy
    return [_turn_text(message) for message in messages if message["role"] == "user"]


def _turn_text(message: Message) -> str:
    """A turn's text, followed by the hashes of any images."""
    images = (xxhash.xxh3_128_hexdigest(url.encode()) for url in images_in([message]))
    return "\0".join([message["content"], *images])


def _system_messages(record: Conversation) -> list[Message]:
    messages = record.messages or record.readable_copy
    first_user = [message["role"] for message in messages].index("user")
    return [message for message in messages[:first_user] if message["role"] == "system"]


def _turn_hashes(record: Conversation) -> TurnHashes:
    """Plain text and token ids have no turns. They count as one, so that they can be held out."""
    texts = _user_turns(record) or [record.text or str(record.input_ids)]
    return tuple(map(turn_hash, texts))


def _fixed_openings(conversations: Collection[TurnHashes]) -> set[TurnHashes]:
    starts = {turns[:length] for turns in conversations for length in range(2, len(turns) + 1)}
    branches = Counter(start[:-1] for start in starts)
    return {opening for opening, count in branches.items() if count > _MAX_BRANCHES}
