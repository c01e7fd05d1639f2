"""Walking many conversations turn by turn through a back end."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import xxhash

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message, request_ends
from ds_dflash.data.template.chat_template import TemplateRejection, prompt_ids, tokenizer_id
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.generation.backend import Answer, Backend, Question, Refusal
from ds_dflash.generation.journal_log import Entry
from ds_dflash.generation.replies import Replies

_REPLACED_ROLES = ("assistant", "tool")
_SHORTEST_ANSWER: Message = {"role": "assistant", "content": "."}


@dataclass
class _Dialogue:
    source: Conversation
    ahead: deque[Message]
    written: list[Message] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    prompt_ids: list[int] = field(default_factory=list)


class Turns:
    """Has the back end answer every user turn, with its own earlier answers as the history."""

    def __init__(
        self, config: RunConfig, tokenizer: Any, context_tokens: int, vocab_size: int | None = None
    ) -> None:
        self._vocab_size = vocab_size or len(tokenizer)
        self.config, self.tokenizer, self.context_tokens = config, tokenizer, context_tokens
        self.tokenizer_id, self.replies = tokenizer_id(tokenizer), Replies(tokenizer, config.data)

    def answer(
        self,
        rows: Iterable[tuple[int, Conversation | BadRecord]],
        backend: Backend,
        at_once: int,
        tick: Callable[[], None],
    ) -> Iterator[Entry]:
        """One entry for each numbered row, as it ends. `tick` is called often, also while nothing ends."""
        templated = TemplatedTextParser(self.tokenizer, self.config.data)
        unread = ((index, templated.as_chat(row)) for index, row in rows)
        active: dict[int, _Dialogue] = {}
        while True:
            while len(active) < at_once and (numbered := next(unread, None)):
                index, row = numbered
                if isinstance(row, BadRecord):
                    yield Entry(index, None, {"lost": 1}, f"{row.location}: {row.reason}")
                    continue
                kept = deque(
                    message for message in row.messages if message["role"] not in _REPLACED_ROLES
                )
                active[index] = _Dialogue(row, kept)
                active[index].counts["tool_results"] = sum(
                    message["role"] == "tool" for message in row.messages
                )
                yield from self._go_on(index, active, backend)
            if not active:
                return
            for index, answer in backend.collect().items():
                if isinstance(answer, Refusal):
                    yield self._entry(index, active.pop(index), answer.reason)
                else:
                    _record(active[index], self.replies.tidied(answer, active[index].prompt_ids))
                    yield from self._go_on(index, active, backend)
            tick()

    def question(
        self,
        messages: list[Message],
        tools: Any,
        name: str,
        template_args: dict[str, Any] | None = None,
    ) -> Question | Refusal:
        """The question for the last of `messages`, with a seed that follows from the run's seed and `name`."""
        try:
            ids = prompt_ids(self.tokenizer, messages, tools, self.config.data, template_args)
        except TemplateRejection as error:
            return Refusal(str(error))
        if (largest := max(ids, default=0)) >= self._vocab_size:
            return Refusal(
                f"token id {largest} is outside the target's vocabulary of {self._vocab_size}"
            )
        room = self.context_tokens - len(ids)
        if room < 1:
            return Refusal(
                f"its {len(ids)} tokens fill the context of {self.context_tokens} (generate.context_tokens)"
            )
        seed = xxhash.xxh64_intdigest(f"{self.config.seed} {name}".encode()) >> 1
        return Question(
            messages,
            tools,
            ids,
            min(room, self.config.generate.max_new_tokens),
            seed,
            template_args or {},
        )

    def answerable(self, row: Conversation) -> tuple[int, str | None]:
        """How many user turns can be asked at best, if the answers are short, and what stops the next."""
        chat, ends = outline(row)

        def problem(end: int) -> str | None:
            question = self.question(chat[:end], row.tools, "", row.template_args)
            return question.reason if isinstance(question, Refusal) else None

        if problem(ends[-1]) is None:
            return len(ends), None
        count = bisect_left(ends, True, hi=len(ends) - 1, key=lambda end: problem(end) is not None)
        return count, problem(ends[count])

    def _go_on(self, index: int, active: dict[int, _Dialogue], backend: Backend) -> Iterator[Entry]:
        """Submit the next user turn, or end the conversation if there is none to submit."""
        dialogue, problem = active[index], None
        while dialogue.ahead and not problem:
            dialogue.written.append(dialogue.ahead.popleft())
            if dialogue.written[-1]["role"] == "user":
                name = f"{index} {len(dialogue.written)}"
                source = dialogue.source
                question = self.question(
                    list(dialogue.written), source.tools, name, source.template_args
                )
                if isinstance(question, Question):
                    dialogue.prompt_ids = question.prompt_ids
                    backend.submit(index, question)
                    return
                problem = question.reason
        yield self._entry(index, active.pop(index), problem)

    def _entry(self, index: int, dialogue: _Dialogue, problem: str | None) -> Entry:
        source, messages, answered = dialogue.source, dialogue.written, dialogue.counts["responses"]
        dialogue.counts["lost"] = count_lost(source, answered)
        if not answered:
            reason = problem or "it has no user turn to answer"
            return Entry(
                index, None, {"lost": dialogue.counts["lost"]}, f"{source.location}: {reason}"
            )
        while messages[-1]["role"] != "assistant":
            messages.pop()
        row: dict[str, Any] = {"messages": [_as_stored(message) for message in messages]}
        row |= {"tools": source.tools} if source.tools else {}
        row |= {"chat_template_kwargs": source.template_args} if source.template_args else {}
        row["tokenizer"] = self.tokenizer_id
        note = problem and f"{source.location}, turn {answered + 1}: {problem}"
        return Entry(index, row, dict(+dialogue.counts), note)


def _as_stored(message: Message) -> Message:
    """A cut answer says so in the words of OpenAI's API, which other programs know too."""
    stored = {key: value for key, value in message.items() if key != "stopped"}
    return stored | {"finish_reason": "length"} if "stopped" in message else stored


def outline(row: Conversation) -> tuple[list[Message], list[int]]:
    """The chat that will be written, with the shortest of answers, and the place of each of them."""
    chat: list[Message] = []
    for message in row.messages:
        if message["role"] not in _REPLACED_ROLES:
            chat.append(message)
        if message["role"] == "user":
            chat.append(_SHORTEST_ANSWER)
    return chat, [index for index, message in enumerate(chat) if message is _SHORTEST_ANSWER]


def count_lost(row: Conversation, answered: int | None = None) -> int:
    """Its requests that stay without an answer, once the first ``answered`` user turns have theirs; by default, all."""
    users = [index for index, message in enumerate(row.messages) if message["role"] == "user"]
    return len(set(request_ends(row.messages)) - set(users[:answered]))


def _record(dialogue: _Dialogue, answer: Answer) -> None:
    ids = answer.message.get("token_ids", ())
    # Ids show by themselves whether they end in a stop token.
    dialogue.written.append(
        answer.message if answer.stopped or ids else answer.message | {"stopped": False}
    )
    tokens = len(ids) or answer.tokens
    dialogue.counts.update(
        responses=1, tokens=tokens, cut=int(not answer.stopped), without_ids=int(not ids)
    )
