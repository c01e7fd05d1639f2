"""From a record to segments, in which each answer follows the prompt that a server would build.

A segment is kept only if it has an anchor, a position to draft from: two supervised tokens in a
row.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, images_in
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.template.answer_text import (
    AnswerForm,
    AnswerRenderer,
    UnsupportedToolCall,
    read_answer_form,
)
from ds_dflash.data.template.chat_template import (
    Template,
    TemplateRejection,
    encode,
    rejecting_images,
    tokenizer_id,
)
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.data.tokens.incremental import (
    NeedsWholeChat,
    PieceEncoder,
    PromptRenderer,
    Segment,
    SegmentBuilder,
    reply_spans,
)
from ds_dflash.errors import UserError
from ds_dflash.images.processor import TEXT_ONLY, ImageProcessor
from ds_dflash.images.table import Image, has_images, without_image_ids
from ds_dflash.terminal import printable

NO_RESPONSE = (
    "it has a prompt but no response; run `ds-dflash generate` to have the target write the "
    "responses, or name their column in data.columns"
)
# This is far above any real text's average, so text past this many characters for each token of the
# context is cut in any case. Tokenising it would only take time and gigabytes.
_CHARS_PER_TOKEN = 64


@dataclass
class TokenisedRecord:
    """A record's segments, cut at the context's end. Those with no anchor are left out."""

    location: str
    segments: list[Segment] = field(default_factory=list)
    answers: int = 1
    """How many answers the record offers for training."""
    answers_kept: float = 0
    """How many of them are in the segments. One that is cut counts by the share that is left."""
    rejected: bool = False
    """Whether the record's own label marks its answer as a bad example."""
    truncated: bool = False
    cut_at_row: bool = False
    """Whether it was truncated at a row's end, as its images cannot be in a chain."""
    dropped_reasoning: bool = False
    """Whether it has reasoning that the chat template has no place for."""
    ended_at_call: bool = False
    """Whether it stops before a tool call that the template cannot show."""
    argument_mistakes: Sequence[str] = ()
    """The harmless mistakes in the record's own template arguments."""
    images: Sequence[Image] = ()
    """Those whose ids its segments may have."""


@dataclass(frozen=True)
class _Renderers:
    """What renders chats under one set of template arguments, and the mistakes in those."""

    template: Template
    answers: AnswerRenderer
    answer_form: Callable[[], AnswerForm]
    """Returns what the target writes around an answer, which is found only on the first call."""
    mistakes: list[str]


class Segmenter:
    """Tokenises records into segments."""

    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        vocab_size: int,
        processor: ImageProcessor = TEXT_ONLY,
    ) -> None:
        self.processor = processor
        self._tokenizer = tokenizer
        self._config = config
        self._vocab_size = vocab_size
        self._max_tokens = config.segment_tokens
        self._max_chars = _CHARS_PER_TOKEN * config.segment_tokens
        self._template = Template(tokenizer, config, processor)
        self._encoder = PieceEncoder(tokenizer, str(self._template.source))
        self._renderers = lru_cache(self._make_renderers)
        self._tokenizer_id = tokenizer_id(tokenizer)
        self.templated = TemplatedTextParser(tokenizer, config)

    def tokenise(self, record: Conversation | BadRecord) -> TokenisedRecord | BadRecord:
        """Tokenise one record.

        The caller first passes it to ``self.templated.as_chat``, which recovers the messages from
        text that has been through a chat template already.
        """
        if isinstance(record, BadRecord):
            return record
        if record.rejected:
            return TokenisedRecord(record.location, rejected=True)
        has_ids = record.input_ids is not None or any(
            "token_ids" in message for message in record.messages
        )
        if has_ids and record.tokenizer not in (None, self._tokenizer_id):
            other = printable(record.tokenizer or "", 40)
            raise UserError(
                f"{record.location}: its token ids are from another tokenizer ('{other}') than the "
                f"target's ('{self._tokenizer_id}'). Run `ds-dflash generate` again with this "
                "target."
            )
        try:
            result = self._chat(record) if record.messages else self._text_or_ids(record)
            return self._cut_to_context(result)
        except RecordError as error:
            return BadRecord(record.location, str(error))

    def _text_or_ids(self, record: Conversation) -> TokenisedRecord:
        result = TokenisedRecord(record.location)
        ids = record.input_ids
        if ids is None:
            ids = self._document(record.text or "", result)
        mask = record.loss_mask
        if mask is None:
            # Nothing predicts the first token.
            mask = [index > 0 for index in range(len(ids))]
        result.segments.append(Segment(ids, bytes(mask)))
        result.answers = len(list(reply_spans(bytes(mask))))
        return result

    def _document(self, text: str, result: TokenisedRecord) -> list[int]:
        """Tokenise plain text, and end it with the EOS unless it was clipped."""
        ids = encode(self._tokenizer, [self._clip(text, result)], special_tokens=True)[0]
        bos = self._tokenizer.bos_token_id
        eos = self._tokenizer.eos_token_id
        # Text that was rendered with a template already has the token that the tokenizer adds.
        if ids[:2] == [bos, bos]:
            del ids[0]
        return ids if eos is None or result.truncated or eos in ids[-2:] else [*ids, eos]

    def _clip(self, text: str, result: TokenisedRecord) -> str:
        """Cut a text that cannot fit the context, and note that in ``result``."""
        result.truncated |= len(text) > self._max_chars
        return text[: self._max_chars]

    def _make_renderers(self, record_args: str) -> _Renderers:
        """Make the renderers for a record's arguments, which come as JSON to be hashable."""
        args = json.loads(record_args)
        template, mistakes = self._template.for_record(args)
        config = self._config.model_copy(
            update={"template_args": self._config.template_args | args}
        )
        form = cache(lambda: read_answer_form(self._tokenizer, config))
        return _Renderers(template, AnswerRenderer(template, self._tokenizer), form, mistakes)

    def _chat(self, record: Conversation) -> TokenisedRecord:
        roles = [message["role"] for message in record.messages]
        # A greeting before the first question is the application's text, not the model's.
        answers = [
            index for index in range(roles.index("user"), len(roles)) if roles[index] == "assistant"
        ]
        if not answers:
            raise RecordError(NO_RESPONSE)
        # The first `history` messages came with a logged request. The answers among them were
        # written after other prompts, if the target wrote them at all. `weight: 0` marks context.
        supervised = [
            index
            for index in answers
            if index >= record.history and record.messages[index].get("weight") != 0
        ]
        renderers = self._renderers(json.dumps(record.template_args))
        self._encoder.trim()
        prompts = PromptRenderer(
            renderers.template, record.messages, record.tools, answers[0], shorten=True
        )
        try:
            return self._turns(record, supervised, renderers, prompts)
        except (NeedsWholeChat, TemplateRejection):
            if not prompts.has_shortened:
                raise
        # Leaving out the middle of the chat may have caused that, so each prompt is rendered whole.
        prompts = PromptRenderer(
            renderers.template, record.messages, record.tools, answers[0], shorten=False
        )
        return self._turns(record, supervised, renderers, prompts)

    def _turns(
        self,
        record: Conversation,
        supervised: list[int],
        renderers: _Renderers,
        prompts: PromptRenderer,
    ) -> TokenisedRecord:
        """Tokenise the answers at the indices ``supervised``, each after its prompt."""
        result = TokenisedRecord(
            record.location, answers=len(supervised), argument_mistakes=renderers.mistakes
        )
        chat = SegmentBuilder(self._encoder)
        checked = 0
        for index in supervised:
            message = record.messages[index]
            prompt = prompts.before(index, final=index == supervised[-1])
            if prompt.chars > self._max_chars:
                result.truncated = True
                break
            prompt_tokens = chat.add_prompt(prompt)
            # A long chat is not followed far past the context's end.
            if prompt_tokens >= self._max_tokens and prompt.chars > 4 * self._max_tokens:
                result.truncated = True
                break
            # `token_ids` are exactly what the target wrote, so the answer need not be rendered.
            if "token_ids" in message:
                start = renderers.answers.prefill(
                    prompt.history, message, record.tools, prompt.text
                )
                ids = renderers.answer_form().turn(message["token_ids"])
                chat.add_answer(ids, start.prefill, start.replaces_prompt)
                continue
            try:
                for earlier in record.messages[checked:index]:
                    renderers.answers.require_calls_shown(earlier, record.tools)
                checked = index
                answer = renderers.answers.text(prompt.history, message, record.tools, prompt.text)
            except UnsupportedToolCall:
                # The answers so far are usable. Later ones depend on a tool call that this target
                # cannot have made.
                result.ended_at_call = True
                break
            chat.add_answer(
                self._clip(answer.written, result),
                self._clip(answer.prefill, result),
                answer.replaces_prompt,
            )
            result.dropped_reasoning |= answer.dropped_reasoning
        prompts.confirm()
        result.segments = chat.segments()
        urls = images_in(record.messages[: max(supervised, default=0)])
        if urls:
            self._label_images(result, urls)
        return result

    def _label_images(self, result: TokenisedRecord, urls: list[str]) -> None:
        for segment in result.segments:
            with rejecting_images():
                segment.tokens, result.images = self.processor.label(list(segment.tokens), urls)
            segment.needs_one_row = self.processor.facts.looks_ahead and has_images(segment.tokens)

    def _cut_to_context(self, result: TokenisedRecord) -> TokenisedRecord | BadRecord:
        """Check the ids, and cut each segment after its last supervised token that fits."""
        kept = []
        for segment in result.segments:
            text = without_image_ids(segment.tokens) if result.images else segment.tokens
            largest = max(text, default=0)
            if largest >= self._vocab_size:
                reason = (
                    f"token id {largest} is outside the target's vocabulary of {self._vocab_size}"
                )
                return BadRecord(result.location, reason)
            limit = self._max_tokens
            if segment.needs_one_row:
                limit = min(limit, self._config.row_tokens)
            is_cut = segment.supervised.rfind(1) >= limit
            result.truncated |= is_cut
            result.cut_at_row |= is_cut and segment.needs_one_row
            # Nothing is learnt from what follows the last supervised token.
            end = segment.supervised.rfind(1, 0, limit) + 1
            has_anchor = b"\1\1" in segment.supervised[:end]
            if has_anchor:
                tokens = segment.tokens[:end]
                kept.append(Segment(tokens, segment.supervised[:end], segment.needs_one_row))
                result.answers_kept += _answers_before(segment, end)
        return replace(result, segments=kept)


def _answers_before(segment: Segment, end: int) -> float:
    """Count the answers before token ``end``. One that is cut counts by the share that is left."""
    spans = reply_spans(segment.supervised)
    return sum((min(stop, end) - start) / (stop - start) for start, stop in spans if start < end)
