"""Taking many conversations through a backend, one user turn after another."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import (
    BadRecord,
    Conversation,
    Message,
    images_in,
    request_ends,
    with_parts_as_content,
)
from ds_dflash.data.template.chat_template import Template, TemplateRejection, tokenizer_id
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.data.tokens.incremental import PieceEncoder
from ds_dflash.generation.backend import Backend, Refusal, Request, Response, ResponseParser
from ds_dflash.generation.image_lookahead import with_images_measured
from ds_dflash.generation.repeats import LoopCutter
from ds_dflash.images.processor import TEXT_ONLY, ImageProcessor
from ds_dflash.images.table import without_image_ids

_DROPPED_ROLES = ("assistant", "tool")
"""The target writes its own answers, and a tool's results belong to another model's calls."""
_SHORTEST_ANSWER: Message = {"role": "assistant", "content": "."}
"""Stands in for a response that is not written yet, when checking that later turns can fit."""
LOOPED = "repetition"
"""The ``finish_reason`` of an answer that was cut at a loop, which is vLLM's word too."""
_AFTER_A_LOOP = Refusal("the answer before it fell into a loop (generate.stop_loops)")


@dataclass(frozen=True)
class Result:
    """What became of one record of the prompts."""

    index: int
    output: dict[str, Any] | None
    """Its line in the output file, or None if it was skipped."""
    counts: dict[str, int]
    """Its ``responses`` and their ``tokens``; the responses that ``looped``, ``filled_cache``, were
    ``cut`` at another limit or came ``without_ids``; the ``cut_tokens`` of those at either limit;
    the ``repeated_tokens`` and ``tool_results`` dropped; and the requests ``lost``, that is, left
    without a response. A count of zero may be absent."""
    problem: str | None
    """Where and why it was skipped or ended early."""
    server_failed: bool = False
    """Whether a server caused the problem, so that asking again may help."""


class RequestBuilder:
    """Renders a conversation's turns as requests, and refuses those that cannot be answered."""

    def __init__(
        self,
        config: RunConfig,
        tokenizer: Any,
        context_tokens: int,
        vocab_size: int,
        processor: ImageProcessor = TEXT_ONLY,
    ) -> None:
        self.processor = processor
        self.context_tokens = context_tokens
        # Both read the template's file now, so that a later edit of it cannot reach a response.
        self.template = Template(tokenizer, config.data, processor)
        self._templated_text = TemplatedTextParser(tokenizer, config.data)
        self._encoder = PieceEncoder(tokenizer, str(self.template.source))
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._template_args = config.data.template_args
        self._max_new_tokens = config.generate.max_new_tokens
        self._seed = config.seed

    @cached_property
    def tokenizer_id(self) -> str:
        """An ID of the vocabulary that the token ids belong to."""
        return tokenizer_id(self._tokenizer)

    def as_chat(self, record: Conversation | BadRecord) -> Conversation | BadRecord:
        """Split a prompt that already has the template applied into its messages."""
        return self._templated_text.as_chat(record)

    def build(
        self,
        messages: list[Message],
        tools: Any = None,
        template_args: dict[str, Any] | None = None,
        name: str = "",
        pieces: dict[str, list[int]] | None = None,
    ) -> Request | Refusal:
        """Build the request that answers ``messages``, seeded by the run's seed and ``name``.

        A chat that passes the same ``pieces`` with each turn has its history tokenised only once.
        """
        own_args = template_args or {}
        try:
            template, _ = self.template.for_record(own_args)
            text = template.render(messages, tools, prompt=True)
        except TemplateRejection as error:
            return Refusal(str(error))
        served_ids = self._encoder.encode_reusing(text, {} if pieces is None else pieces)
        ids, images = self.processor.label(served_ids, images_in(messages))
        largest_id = max(without_image_ids(ids) if images else ids, default=0)
        if largest_id >= self._vocab_size:
            return Refusal(
                f"token id {largest_id} is outside the target's vocabulary of {self._vocab_size}"
            )
        room = self.context_tokens - len(ids)
        if room < 1:
            return Refusal(
                f"its {len(ids)} tokens fill the context of {self.context_tokens} "
                "(generate.context_tokens, data.context_tokens or the target's limit)"
            )
        # The shift makes it fit a signed 64-bit integer.
        seed = xxhash.xxh64_intdigest(f"{self._seed} {name}".encode()) >> 1
        return Request(
            messages=messages,
            tools=tools,
            template_args=self._template_args | own_args,
            prompt_ids=ids,
            max_new_tokens=min(room, self._max_new_tokens),
            seed=seed,
            images=images,
            served_ids=served_ids if images else None,
        )

    def answerable_turns(self, record: Conversation) -> tuple[int, str | None]:
        """Count the user turns that can be answered if every answer is as short as possible.

        Also return why the next turn cannot be answered, or None if all can.
        """
        chat, answer_indices = with_shortest_answers(record)

        def problem(end: int) -> str | None:
            request = self.build(chat[:end], record.tools, record.template_args)
            return request.reason if isinstance(request, Refusal) else None

        if problem(answer_indices[-1]) is None:
            return len(answer_indices), None
        count = bisect_left(answer_indices[:-1], True, key=lambda end: problem(end) is not None)
        return count, problem(answer_indices[count])


@dataclass
class _ActiveConversation:
    """A record that is being answered, with the messages and responses so far."""

    record: Conversation
    remaining: deque[Message]
    """The record's messages that are not in the history yet."""
    history: list[Message] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    prompt_ids: list[int] = field(default_factory=list)
    """The prompt of the request that is under way."""
    pieces: dict[str, list[int]] = field(default_factory=dict)
    """The ids of that prompt's pieces, by their text."""

    @classmethod
    def start(cls, record: Conversation) -> "_ActiveConversation":
        prompt_messages = deque(
            each for each in record.messages if each["role"] not in _DROPPED_ROLES
        )
        tool_results = sum(each["role"] == "tool" for each in record.messages)
        return cls(record, prompt_messages, counts=Counter(tool_results=tool_results))

    def add_response(self, response: Response) -> None:
        message = response.message
        ids = message.get("token_ids", ())
        if response.looped:
            message = message | {"finish_reason": LOOPED}
        elif not response.stopped and not ids:
            # Ids would show that no stop token came.
            message = message | {"stopped": False}
        self.history.append(message)
        tokens = len(ids) or response.completion_tokens
        self.counts.update(responses=1, tokens=tokens, without_ids=int(not ids))
        if response.looped:
            self.counts.update(looped=1, repeated_tokens=response.repeated_tokens)
        elif not response.stopped:
            self.counts["filled_cache" if response.filled_cache else "cut"] += 1
            self.counts["cut_tokens"] += tokens


class ConversationLoop:
    """Has a backend answer every user turn, with the target's earlier answers as the history.

    With a ``cutter``, a conversation ends at an answer that loops, since no client would send
    its remains back as the history.
    """

    def __init__(
        self,
        requests: RequestBuilder,
        parser: ResponseParser,
        backend: Backend,
        cutter: LoopCutter | None = None,
    ) -> None:
        self._requests = requests
        self._parser = parser
        self._backend = backend
        self._cutter = cutter
        self._active: dict[int, _ActiveConversation] = {}

    def run(
        self,
        records: Iterable[tuple[int, Conversation | BadRecord]],
        max_active: int,
        on_step: Callable[[], None],
    ) -> Iterator[Result]:
        """Yield the result of each numbered record as it ends.

        ``on_step`` is called after each step of the backend, also while no conversation ends.
        """
        unread = with_images_measured(records, self._requests.processor)
        while True:
            while len(self._active) < max_active and (numbered := next(unread, None)):
                yield from self._start(*numbered)
            if not self._active:
                return
            for index, outcome in self._backend.collect().items():
                if isinstance(outcome, Refusal):
                    yield self._finish(index, outcome)
                else:
                    conversation = self._active[index]
                    conversation.add_response(self._cleaned(outcome, conversation.prompt_ids))
                    yield from self._advance(index)
            on_step()

    def _cleaned(self, response: Response, prompt_ids: list[int]) -> Response:
        response = self._parser.trim(response, prompt_ids)
        if self._cutter:
            without_repeats = self._cutter.cut(response, prompt_ids)
            if without_repeats.looped:
                return self._parser.trim(without_repeats, prompt_ids)
        return response

    def _start(self, index: int, record: Conversation | BadRecord) -> Iterator[Result]:
        record = self._requests.as_chat(record)
        if isinstance(record, BadRecord):
            yield Result(index, None, {"lost": 1}, f"{record.location}: {record.reason}")
        else:
            self._active[index] = _ActiveConversation.start(record)
            yield from self._advance(index)

    def _advance(self, index: int) -> Iterator[Result]:
        """Submit the next user turn. If there is none to submit, yield the result instead."""
        conversation = self._active[index]
        record = conversation.record
        history = conversation.history
        while conversation.remaining:
            history.append(conversation.remaining.popleft())
            if history[-1]["role"] != "user":
                continue
            if conversation.counts["looped"]:
                yield self._finish(index, _AFTER_A_LOOP)
                return
            name = f"{index} {len(history)}"
            request = self._requests.build(
                list(history), record.tools, record.template_args, name, conversation.pieces
            )
            if isinstance(request, Refusal):
                yield self._finish(index, request)
            else:
                conversation.prompt_ids = request.prompt_ids
                self._backend.submit(index, request)
            return
        yield self._finish(index, None)

    def _finish(self, index: int, refusal: Refusal | None) -> Result:
        conversation = self._active.pop(index)
        record = conversation.record
        answered_turns = conversation.counts["responses"]
        lost = count_lost(record, answered_turns)
        server_failed = refusal is not None and refusal.by_server
        if not answered_turns:
            reason = refusal.reason if refusal else "it has no user turn to answer"
            return Result(
                index, None, {"lost": lost}, f"{record.location}: {reason}", server_failed
            )
        counts = {name: count for name, count in conversation.counts.items() if count}
        if lost:
            counts["lost"] = lost
        problem = (
            f"{record.location}, turn {answered_turns + 1}: {refusal.reason}" if refusal else None
        )
        return Result(index, self._output(conversation), counts, problem, server_failed)

    def _output(self, conversation: _ActiveConversation) -> dict[str, Any]:
        """The conversation up to its last answer, as a line of the output file."""
        record = conversation.record
        messages = list(conversation.history)
        while messages[-1]["role"] != "assistant":
            messages.pop()
        output: dict[str, Any] = {"messages": [_as_stored(message) for message in messages]}
        if record.tools:
            output["tools"] = record.tools
        if record.template_args:
            output["chat_template_kwargs"] = record.template_args
        output["tokenizer"] = self._requests.tokenizer_id
        return output


def _as_stored(message: Message) -> Message:
    """Mark a cut answer in the words of OpenAI's API, which other programs know too."""
    stored = {key: value for key, value in message.items() if key != "stopped"}
    stored = with_parts_as_content(stored)
    if "stopped" in message:
        stored["finish_reason"] = "length"
    return stored


def with_shortest_answers(record: Conversation) -> tuple[list[Message], list[int]]:
    """Return the chat with a placeholder answer after each user turn, and the answers' indices."""
    chat: list[Message] = []
    answer_indices = []
    for message in record.messages:
        if message["role"] not in _DROPPED_ROLES:
            chat.append(message)
        if message["role"] == "user":
            answer_indices.append(len(chat))
            chat.append(_SHORTEST_ANSWER)
    return chat, answer_indices


def count_lost(record: Conversation, answered_turns: int | None = None) -> int:
    """Count the requests left without a response once the first user turns are answered.

    By default every user turn is, so only the requests after a tool's result are lost.
    """
    users = [index for index, message in enumerate(record.messages) if message["role"] == "user"]
    return len(set(request_ends(record.messages)) - set(users[:answered_turns]))
