"""From conversations to segments: runs of tokens in which each answer stands behind its serving prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRow, Conversation, RowError
from ds_dflash.data.rows.answer_form import read_answer_form
from ds_dflash.data.rows.answer_text import Answers, UnshownCall
from ds_dflash.data.rows.chat_template import Template, encode, tokenizer_id
from ds_dflash.errors import UserError
from ds_dflash.reporting.text import printable

NO_RESPONSE = (
    "it has a prompt but no response; run `ds-dflash generate` to have the target write the responses, "
    "or name their column in data.columns"
)
_BATCH_ROWS = 512
_BATCH_SIZE = 2_000_000
# Far above any real text's average, so text past this many characters for each token of a row is cut in any case.
# Tokenising it would only take time and gigabytes.
_CHARS_PER_TOKEN = 64


@dataclass
class Segment:
    """Tokens that attend to each other, and for each a byte that is 1 where it is supervised."""

    tokens: list[int]
    supervised: bytes


@dataclass
class Tokenised:
    """One conversation, cut to the row length. Segments with no anchor are gone, so there may be none."""

    location: str
    segments: list[Segment] = field(default_factory=list)
    truncated: bool = False
    dropped_reasoning: bool = False
    ended_at_call: bool = False
    """It stops before a tool call that the template cannot show."""
    turns: list[tuple[str, str | list[int]]] = field(default_factory=list)
    """What the segments are made from: each prompt, with its answer as text or as the ids that the target gave."""

    def size(self) -> int:
        given = sum(len(segment.tokens) for segment in self.segments)
        return given + sum(len(prompt) + len(answer) for prompt, answer in self.turns)

    def texts(self) -> Iterator[str]:
        for prompt, answer in self.turns:
            yield prompt
            if isinstance(answer, str):
                # Alone, an answer would start a text, where SentencePiece puts a space that the model does not.
                yield prompt + answer


class Segmenter:
    def __init__(self, tokenizer: Any, config: DataConfig, vocab_size: int) -> None:
        self._tokenizer, self._row_tokens, self._vocab_size = tokenizer, config.row_tokens, vocab_size
        self._max_chars = _CHARS_PER_TOKEN * config.row_tokens
        self._template = Template(tokenizer, config)
        self._answers = Answers(self._template, tokenizer)
        self._form = cache(lambda: read_answer_form(tokenizer, config))
        self._tokenizer_id = tokenizer_id(tokenizer)

    def tokenise(self, rows: Iterable[Conversation | BadRow]) -> Iterator[Tokenised | BadRow]:
        """One result for each row, in order."""
        batch: list[Tokenised | BadRow] = []
        size = 0
        for row in rows:
            try:
                result = row if isinstance(row, BadRow) else self._begin(row)
            except RowError as error:
                result = BadRow(row.location, str(error))
            batch.append(result)
            size += 0 if isinstance(result, BadRow) else result.size()
            if len(batch) == _BATCH_ROWS or size > _BATCH_SIZE:
                yield from self._finish(batch)
                batch, size = [], 0
        yield from self._finish(batch)

    def _begin(self, row: Conversation) -> Tokenised:
        """A chat's turns, which wait for their batch to be tokenised, or the one segment of any other row."""
        has_ids = row.input_ids is not None or any("token_ids" in message for message in row.messages)
        if has_ids and row.tokenizer not in (None, self._tokenizer_id):
            raise UserError(
                f"{row.location}: its token ids are from another tokenizer ('{printable(row.tokenizer or '', 40)}') "
                f"than the target's ('{self._tokenizer_id}'). Run `ds-dflash generate` again with this target."
            )
        result = Tokenised(row.location)
        if row.messages:
            self._render_turns(row, result)
        else:
            ids = self._document(row.text or "", result) if row.input_ids is None else row.input_ids
            # Nothing predicts the first token.
            mask = [index > 0 for index in range(len(ids))] if row.loss_mask is None else row.loss_mask
            result.segments.append(Segment(ids, bytes(mask)))
        return result

    def _clip(self, text: str, result: Tokenised) -> str:
        result.truncated |= len(text) > self._max_chars
        return text[: self._max_chars]

    def _too_long(self, prompt: str) -> bool:
        """Whether a prompt is known to fill the row. Short ones are left to be tokenised in a batch."""
        if len(prompt) > self._max_chars:
            return True
        return len(prompt) > 4 * self._row_tokens and len(encode(self._tokenizer, [prompt])[0]) >= self._row_tokens

    def _document(self, text: str, result: Tokenised) -> list[int]:
        ids = encode(self._tokenizer, [self._clip(text, result)], special_tokens=True)[0]
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        # Text that was rendered with a template already has the token that the tokenizer adds.
        if ids[:2] == [bos, bos]:
            del ids[0]
        return ids if eos is None or result.truncated or eos in ids[-2:] else [*ids, eos]

    def _render_turns(self, row: Conversation, result: Tokenised) -> None:
        roles = [message["role"] for message in row.messages]
        # A greeting before the first question is the application's text, not the model's.
        answers = [index for index in range(roles.index("user"), len(roles)) if roles[index] == "assistant"]
        if not answers:
            raise RowError(NO_RESPONSE)
        for index in answers:
            history, message = row.messages[:index], row.messages[index]
            if message.get("weight") == 0:
                continue
            prompt = self._template.render(history, row.tools, prompt=True)
            # Each turn renders all before it, so a long chat must not be followed past the row's end.
            if self._too_long(prompt):
                result.truncated = True
                return
            if "token_ids" in message:
                result.turns.append((prompt, self._form().turn(message["token_ids"])))
                continue
            try:
                text, dropped = self._answers.text(history, message, row.tools, prompt)
            except UnshownCall:
                # The answers so far are sound. Later ones rest on a call that this target cannot have made.
                result.ended_at_call = True
                return
            result.turns.append((prompt, self._clip(text, result)))
            result.dropped_reasoning |= dropped

    def _finish(self, batch: list[Tokenised | BadRow]) -> Iterator[Tokenised | BadRow]:
        texts = [text for result in batch if isinstance(result, Tokenised) for text in result.texts()]
        encoded = iter(encode(self._tokenizer, texts))
        for result in batch:
            if isinstance(result, BadRow):
                yield result
                continue
            for _, answer in result.turns:
                prompt = next(encoded)
                ids = self._answer_ids(prompt, next(encoded), answer) if isinstance(answer, str) else answer
                _add_turn(result.segments, prompt, ids)
            yield self._cut(result)

    def _answer_ids(self, prompt: list[int], together: list[int], answer: str) -> list[int]:
        if together[: len(prompt)] == prompt:
            return together[len(prompt) :]
        # A token spans the seam, but the model can only write after the prompt's last token.
        return encode(self._tokenizer, [answer])[0]

    def _cut(self, result: Tokenised) -> Tokenised | BadRow:
        kept = []
        for segment in result.segments:
            if (largest := max(segment.tokens, default=0)) >= self._vocab_size:
                reason = f"token id {largest} is outside the target's vocabulary of {self._vocab_size}"
                return BadRow(result.location, reason)
            result.truncated |= segment.supervised.rfind(1) >= self._row_tokens
            # Nothing is learnt from what follows the last supervised token.
            end = segment.supervised.rfind(1, 0, self._row_tokens) + 1
            if b"\1\1" in segment.supervised[:end]:
                kept.append(Segment(segment.tokens[:end], segment.supervised[:end]))
        return replace(result, segments=kept)


def _add_turn(segments: list[Segment], prompt: list[int], answer: list[int]) -> None:
    """Extend the last segment if the prompt starts with exactly its tokens, else start another."""
    known = b""
    if segments and prompt[: len(segments[-1].tokens)] == segments[-1].tokens:
        known = segments.pop().supervised
    segments.append(Segment(prompt + answer, known.ljust(len(prompt), b"\0") + b"\1" * len(answer)))
