"""From a record to segments: runs of tokens in which each answer stands behind its serving prompt."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.rows.answer_form import AnswerForm, read_answer_form
from ds_dflash.data.rows.answer_text import Answers, UnshownCall
from ds_dflash.data.rows.chat_prompts import NeedsWholeChat, Prompts
from ds_dflash.data.rows.chat_template import Template, TemplateRejection, encode, tokenizer_id
from ds_dflash.data.rows.growing_chat import GrowingChat, Segment
from ds_dflash.data.rows.pieces import PieceEncoder
from ds_dflash.data.rows.requests import replies
from ds_dflash.data.rows.templated_text import TemplatedText
from ds_dflash.errors import UserError
from ds_dflash.terminal import printable

NO_RESPONSE = (
    "it has a prompt but no response; run `ds-dflash generate` to have the target write the responses, "
    "or name their column in data.columns"
)
# Far above any real text's average, so text past this many characters for each token of a row is cut in any case.
# Tokenising it would only take time and gigabytes.
_CHARS_PER_TOKEN = 64


@dataclass
class Tokenised:
    """One record, cut to the row length. Segments with no anchor are gone, so there may be none."""

    location: str
    segments: list[Segment] = field(default_factory=list)
    answers: int = 1
    """Those that the record offers for training."""
    kept: float = 0
    """Those that are in the segments. One that is cut counts by the share that is left."""
    rejected: bool = False
    truncated: bool = False
    dropped_reasoning: bool = False
    ended_at_call: bool = False
    """It stops before a tool call that the template cannot show."""
    argument_mistakes: Sequence[str] = ()
    """The harmless ones in the row's own template arguments."""


@dataclass(frozen=True)
class _Serving:
    """How chats are served under one set of template arguments."""

    template: Template
    answers: Answers
    form: Callable[[], AnswerForm]
    mistakes: list[str]


class Segmenter:
    def __init__(self, tokenizer: Any, config: DataConfig, vocab_size: int) -> None:
        self._tokenizer, self._config, self._vocab_size = tokenizer, config, vocab_size
        self._row_tokens, self._max_chars = config.row_tokens, _CHARS_PER_TOKEN * config.row_tokens
        self._template = Template(tokenizer, config)
        self._encoder = PieceEncoder(tokenizer, str(self._template.source))
        self._serving = lru_cache(self._find_serving)
        self._tokenizer_id = tokenizer_id(tokenizer)
        self.templated = TemplatedText(tokenizer, config)

    def tokenise_row(self, row: Conversation | BadRecord) -> Tokenised | BadRecord:
        """For a record that has been through ``templated.as_chat``."""
        if isinstance(row, BadRecord):
            return row
        if row.rejected:
            return Tokenised(row.location, rejected=True)
        has_ids = row.input_ids is not None or any(
            "token_ids" in message for message in row.messages
        )
        if has_ids and row.tokenizer not in (None, self._tokenizer_id):
            raise UserError(
                f"{row.location}: its token ids are from another tokenizer ('{printable(row.tokenizer or '', 40)}') "
                f"than the target's ('{self._tokenizer_id}'). Run `ds-dflash generate` again with this target."
            )
        try:
            return self._cut(self._chat(row) if row.messages else self._plain(row))
        except RecordError as error:
            return BadRecord(row.location, str(error))

    def _plain(self, row: Conversation) -> Tokenised:
        result = Tokenised(row.location)
        ids = self._document(row.text or "", result) if row.input_ids is None else row.input_ids
        # Nothing predicts the first token.
        mask = [index > 0 for index in range(len(ids))] if row.loss_mask is None else row.loss_mask
        result.segments.append(Segment(ids, bytes(mask)))
        result.answers = len(list(replies(bytes(mask))))
        return result

    def _document(self, text: str, result: Tokenised) -> list[int]:
        ids = encode(self._tokenizer, [self._clip(text, result)], special_tokens=True)[0]
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        # Text that was rendered with a template already has the token that the tokenizer adds.
        if ids[:2] == [bos, bos]:
            del ids[0]
        return ids if eos is None or result.truncated or eos in ids[-2:] else [*ids, eos]

    def _clip(self, text: str, result: Tokenised) -> str:
        result.truncated |= len(text) > self._max_chars
        return text[: self._max_chars]

    def _find_serving(self, row_args: str) -> _Serving:
        template, mistakes = self._template.for_row(args := json.loads(row_args))
        config = self._config.model_copy(
            update={"template_args": self._config.template_args | args}
        )
        form = cache(lambda: read_answer_form(self._tokenizer, config))
        return _Serving(template, Answers(template, self._tokenizer), form, mistakes)

    def _chat(self, row: Conversation) -> Tokenised:
        roles = [message["role"] for message in row.messages]
        # A greeting before the first question is the application's text, not the model's.
        answers = [
            index for index in range(roles.index("user"), len(roles)) if roles[index] == "assistant"
        ]
        if not answers:
            raise RecordError(NO_RESPONSE)
        # The answers that a logged request carried were written behind other prompts, if by the target at all.
        supervised = [
            index
            for index in answers
            if index >= row.history and row.messages[index].get("weight") != 0
        ]
        serving = self._serving(json.dumps(row.template_args))
        self._encoder.trim()
        prompts = Prompts(serving.template, row.messages, row.tools, answers[0], shorten=True)
        try:
            return self._turns(row, supervised, serving, prompts)
        except (NeedsWholeChat, TemplateRejection):
            if not prompts.guessed:
                raise
        prompts = Prompts(serving.template, row.messages, row.tools, answers[0], shorten=False)
        return self._turns(row, supervised, serving, prompts)

    def _turns(
        self, row: Conversation, supervised: list[int], serving: _Serving, prompts: Prompts
    ) -> Tokenised:
        result = Tokenised(
            row.location, answers=len(supervised), argument_mistakes=serving.mistakes
        )
        chat = GrowingChat(self._encoder)
        checked = 0
        for index in supervised:
            prompt, message = (
                prompts.before(index, final=index == supervised[-1]),
                row.messages[index],
            )
            # A long chat is not followed far past the row's end.
            if prompt.chars > self._max_chars or (
                chat.measure(prompt) >= self._row_tokens and prompt.chars > 4 * self._row_tokens
            ):
                result.truncated = True
                break
            if "token_ids" in message:
                begun = serving.answers.given(prompt.history, message, row.tools, prompt.text)
                chat.add(
                    serving.form().turn(message["token_ids"]), begun.given, begun.replaces_prompt
                )
                continue
            try:
                for earlier in row.messages[checked:index]:
                    serving.answers.require_shown(earlier, row.tools)
                checked = index
                answer = serving.answers.text(prompt.history, message, row.tools, prompt.text)
            except UnshownCall:
                # The answers so far are sound. Later ones rest on a call that this target cannot have made.
                result.ended_at_call = True
                break
            chat.add(
                self._clip(answer.written, result),
                self._clip(answer.given, result),
                answer.replaces_prompt,
            )
            result.dropped_reasoning |= answer.dropped_reasoning
        prompts.confirm()
        result.segments = chat.segments()
        return result

    def _cut(self, result: Tokenised) -> Tokenised | BadRecord:
        kept = []
        for segment in result.segments:
            if (largest := max(segment.tokens, default=0)) >= self._vocab_size:
                reason = (
                    f"token id {largest} is outside the target's vocabulary of {self._vocab_size}"
                )
                return BadRecord(result.location, reason)
            result.truncated |= segment.supervised.rfind(1) >= self._row_tokens
            # Nothing is learnt from what follows the last supervised token.
            end = segment.supervised.rfind(1, 0, self._row_tokens) + 1
            if b"\1\1" in segment.supervised[:end]:
                kept.append(Segment(segment.tokens[:end], segment.supervised[:end]))
                spans = replies(segment.supervised)
                result.kept += sum(
                    (min(stop, end) - start) / (stop - start)
                    for start, stop in spans
                    if start < end
                )
        return replace(result, segments=kept)
