"""Rendering and tokenising a chat turn by turn, at a cost in proportion to its length.

Each prompt of a chat repeats all turns before it, so handling every prompt whole would take
quadratic time. ``PromptRenderer`` renders only what a prompt adds, ``PieceEncoder`` tokenises
repeated text once, and ``SegmentBuilder`` joins the prompts and answers into segments.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.template.answer_layout import THINKING_IS_ON
from ds_dflash.data.template.chat_template import Template, Tools, encode

_MAX_CACHED_CHARS = 200_000


class PieceEncoder:
    """Tokenises text in pieces, and caches the ids of each piece.

    A tokenizer finds its added tokens first, and treats the text between them separately. So text
    can be split before such a token, and the pieces give the same ids as the whole.
    """

    def __init__(self, tokenizer: Any, template_source: str) -> None:
        self._encode: Callable[[str], list[int]] = lambda text: encode(tokenizer, [text])[0]
        split_tokens = []
        if _is_plain_fast_tokenizer(tokenizer):
            # This clears the padding and truncation that the last caller left in the backend.
            self._encode("")
            # It keeps no offsets, so it is about twice as fast as the call through transformers.
            fast = tokenizer.backend_tokenizer.encode_batch_fast
            self._encode = lambda text: fast([text], add_special_tokens=False)[0].ids
            split_tokens = _split_tokens(tokenizer, template_source)
        self._split_points = re.compile("|".join(map(re.escape, split_tokens)) or "(?!)")
        self._cache: dict[str, list[int]] = {}
        self._chars = 0

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._piece, self._split(text))))

    def encode_reusing(self, text: str, known: dict[str, list[int]]) -> list[int]:
        """Encode with the caller's own cache, which is left with just the pieces of ``text``.

        This is for many chats that take turns, and would push each other out of a shared cache.
        """
        pieces = self._split(text)
        current = {piece: known.get(piece) or self._encode(piece) for piece in pieces}
        known.clear()
        known.update(current)
        return list(chain.from_iterable(current[piece] for piece in pieces))

    def last_piece(self, text: str) -> str:
        """Return the last piece, the only one whose ids can change if more text follows."""
        return self._split(text)[-1]

    def trim(self) -> None:
        """Empty the cache if it is too large. Call this between chats: a chat reuses its pieces."""
        if self._chars > _MAX_CACHED_CHARS:
            self._cache = {}
            self._chars = 0

    def _split(self, text: str) -> list[str]:
        starts = [match.start() for match in self._split_points.finditer(text)]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]

    def _piece(self, text: str) -> list[int]:
        if text not in self._cache:
            self._cache[text] = self._encode(text)
            self._chars += len(text)
        return self._cache[text]


def _is_plain_fast_tokenizer(tokenizer: Any) -> bool:
    """Whether the Rust backend does all the work. A subclass's own code may do anything."""
    # At the top, this import would slow every command's start.
    from transformers import PreTrainedTokenizerFast

    return all(
        getattr(type(tokenizer), method, None) is getattr(PreTrainedTokenizerFast, method)
        for method in ("__call__", "_encode_plus")
    )


def _split_tokens(tokenizer: Any, template_source: str) -> list[str]:
    """Return the template's tokens before which a text can be split without changing its ids.

    Such a token is matched wherever its text stands, and leaves the text before it alone.
    """
    backend = tokenizer.backend_tokenizer
    if backend.encode_special_tokens:
        return []
    added = backend.get_added_tokens_decoder().values()
    texts = [token.content for token in added]
    normalises = (
        backend.normalizer
        and json.loads(backend.normalizer.__getstate__()).get("normalizers") != []
    )
    found = []
    for token in added:
        text = token.content
        if text not in template_source and text not in (tokenizer.bos_token, tokenizer.eos_token):
            continue
        if token.lstrip or token.single_word or (token.normalized and normalises):
            continue
        # The token before it may swallow spaces, or need a word to end there.
        if text[0] not in "<[":
            continue
        if not any(_overlap(text, other) or _overlap(other, text) for other in texts):
            found.append(text)
    return found


def _overlap(first: str, second: str) -> bool:
    """Whether ``second`` can start inside ``first``, other than as the very same token."""
    start = first.find(second[0], 1 if first == second else 0)
    while start >= 0 and not second.startswith(first[start : start + len(second)]):
        start = first.find(second[0], start + 1)
    return start >= 0


_ANSWERS_RENDERED_WHOLE = 4
"""Up to this many answers, leaving out the middle of a chat would save nothing."""


class NeedsWholeChat(Exception):
    """The chat's prompts cannot be rendered with its middle left out.

    The template rewrites earlier turns, or how it renders a turn depends on much earlier ones.
    """


@dataclass(frozen=True)
class Prompt:
    """The prompt of one answer, perhaps rendered without the middle of the chat.

    The *true prompt* is the one that the whole history would give.
    """

    history: Sequence[Message]
    """The messages before the answer, perhaps without those in the middle."""
    text: str
    """That history, rendered."""
    continues: bool
    """Whether the true prompt starts with the one before."""
    new: str
    """What the true prompt adds to that one, or else all of it."""
    chars: int
    """The length of the true prompt."""


class PromptRenderer:
    """Renders the prompts of a chat's answers, one after another.

    While a template only adds to its last prompt, the middle of the chat can be left out to see
    what it adds, which ``shorten`` allows. A template is a program, so that is a guess, which one
    rendering of the whole chat has to confirm. The first ``opening`` messages, which stand before
    the first answer, are never left out.
    """

    def __init__(
        self, template: Template, messages: list[Message], tools: Tools, opening: int, shorten: bool
    ) -> None:
        self._template = template
        self._messages = messages
        self._tools = tools
        self._shorten = shorten
        self._opening = messages[:opening]
        self._added: list[str] = []
        """What each prompt added, back to the last one that did not continue."""
        self._index = 0
        self._chars = 0
        self._unconfirmed = False
        """Whether the last prompt was rendered without the middle of the chat."""
        self.has_shortened = False
        """Whether any prompt was rendered without it."""

    def before(self, index: int, final: bool) -> Prompt:
        """Render the prompt of the answer at this index. Calls must come in the chat's order."""
        # The final prompt is rendered whole, as no later one would show that it changes the middle.
        self._unconfirmed = (
            self._shorten and len(self._added) >= _ANSWERS_RENDERED_WHOLE and not final
        )
        if self._unconfirmed:
            self.has_shortened = True
            history = self._opening + self._messages[self._index : index]
            previous = self._first
        else:
            history = self._messages[:index]
            previous = "".join(self._added)
        text = self._render(history)
        continues = text.startswith(previous)
        if not continues:
            previous = ""
            self._chars = 0
            self._added = []
        new = text[len(previous) :]
        # How an answer is rendered depends on Gemma 4's THINKING_IS_ON marker, wherever in the
        # prompt it stands, so a turn that has it may not be left out.
        if not continues or (self._added and THINKING_IS_ON in new):
            if self.has_shortened:
                raise NeedsWholeChat
            self._shorten = False
        self._index = index
        self._chars += len(new)
        self._added.append(new)
        return Prompt(history, text, continues, new, self._chars)

    def confirm(self) -> None:
        """Raise ``NeedsWholeChat`` unless the prompts so far add up to the true one.

        This matters if the caller stops before the final prompt, which is always rendered whole.
        """
        if not self._unconfirmed:
            return
        if "".join(self._added) != self._render(self._messages[: self._index]):
            raise NeedsWholeChat

    @cached_property
    def _first(self) -> str:
        return self._render(self._opening)

    def _render(self, history: list[Message]) -> str:
        return self._template.render(history, self._tools, prompt=True)


@dataclass
class Segment:
    """Tokens that attend to each other: a prompt with its answer, or several turns of a chat."""

    tokens: Sequence[int]
    supervised: bytes
    """A byte for each token, which is 1 if the target wrote it."""
    needs_one_row: bool = False
    """Whether it has images that no two passes of the target can share."""


def reply_spans(supervised: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each run of supervised tokens."""
    return (run.span() for run in re.finditer(b"\1+", supervised))


class SegmentBuilder:
    """Joins a chat's prompts and answers into segments.

    A prompt extends the open segment if it starts with exactly that segment's tokens, and else
    starts a new one. Only a new segment repeats the tokens of earlier turns.
    """

    def __init__(self, encoder: PieceEncoder) -> None:
        self._encoder = encoder
        self._closed: list[Segment] = []
        self._tokens: list[int] = []
        self._supervised = bytearray()
        self._last_piece = ""
        """The latest prompt's last piece, as ``PieceEncoder`` splits it."""
        self._settled = 0
        """How many leading tokens of the open segment no further text can change."""
        self._unsettled: list[int] = []
        """The latest prompt's tokens after those."""

    def add_prompt(self, prompt: Prompt) -> int:
        """Tokenise the next prompt, and return its length in tokens."""
        if not prompt.continues:
            self._last_piece = ""
            self._settled = 0
        text = self._last_piece + prompt.new
        self._unsettled = self._encoder.encode(text)
        self._last_piece = self._encoder.last_piece(text)
        return self._settled + len(self._unsettled)

    def add_answer(
        self, answer: str | list[int], prefill: str = "", replaces_prompt: bool = False
    ) -> None:
        """Add the answer, as text or as ids, to the latest prompt.

        ``prefill`` is the start of the answer that the request supplied, which is not supervised.
        With ``replaces_prompt`` it holds the whole prompt too, and the answer gets its own segment.
        """
        if replaces_prompt:
            self.add_answer([])
            fed = self._encoder.encode(prefill)
            ids = self._answer_ids(prefill, answer)
            self._closed.append(Segment(fed + ids, bytes(len(fed)) + b"\1" * len(ids)))
            return
        newly_settled = len(self._unsettled) - len(self._encoder.encode(self._last_piece))
        prompt_end = self._last_piece + prefill
        rest = self._unsettled[:newly_settled] + self._encoder.encode(prompt_end)
        shared = len(self._tokens) - self._settled
        if rest[:shared] != self._tokens[self._settled :]:
            self._closed = self.segments()
            self._tokens = self._tokens[: self._settled]
            self._supervised = bytearray()
            shared = 0
        ids = self._answer_ids(prompt_end, answer)
        self._tokens += rest[shared:]
        self._settled += newly_settled
        self._supervised += bytes(len(self._tokens) - len(self._supervised)) + b"\1" * len(ids)
        self._tokens += ids

    def segments(self) -> list[Segment]:
        return [*self._closed, Segment(self._tokens, bytes(self._supervised))]

    def _answer_ids(self, before: str, answer: str | list[int]) -> list[int]:
        """Return the ids that the model would write for the answer after the text ``before``."""
        if not isinstance(answer, str):
            return answer
        before_ids = self._encoder.encode(before)
        # At the start of a text, SentencePiece would add a space that the model does not write.
        together = self._encoder.encode(before + answer)
        if together[: len(before_ids)] == before_ids:
            return together[len(before_ids) :]
        # A token spans both texts, but the model can only write after the prompt's last token.
        return self._encoder.encode(answer)
