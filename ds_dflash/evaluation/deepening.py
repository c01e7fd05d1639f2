"""``eval --depth``: asking each request behind earlier turns, made of the set's other requests."""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice, takewhile
from typing import NamedTuple

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import UserError
from ds_dflash.evaluation.prompts import Prompt, PromptReader, PromptSet
from ds_dflash.terminal import plural


class _Exchange(NamedTuple):
    """A user's turn, and all that follows it up to the assistant's answer."""

    conversation: int
    messages: list[Message]


def check_depths(
    depths: Sequence[int], source: str, prompts: Sequence[Prompt], max_tokens: int
) -> None:
    """Refuse depths that these requests cannot be given. It needs no weights."""
    if max(depths) > max_tokens:
        raise UserError(
            f"--depth can be at most {max_tokens:,}, which is the target's context less "
            "--max-new-tokens."
        )
    for prompt in prompts:
        if not _last_turn(prompt):
            raise UserError(
                f"--depth puts earlier turns before a user's, but {prompt.location} has no such "
                "turn: it may be plain text or token ids. Give chats as --prompts."
            )
    if len({prompt.conversation for prompt in prompts}) < 2:
        raise UserError(
            f"--depth makes earlier turns of other conversations, but only one of {source} is "
            "measured. Give more, or raise --limit."
        )


class Deepener:
    """Gives the requests of one set a history. ``answer`` writes the answers that the set lacks."""

    def __init__(
        self,
        prompt_set: PromptSet,
        reader: PromptReader,
        answer: Callable[[list[Prompt]], Sequence[Message]],
        seed: int,
    ) -> None:
        self._prompt_set = prompt_set
        self._reader = reader
        self._seed = seed
        unanswered = [prompt for prompt in prompt_set.prompts if prompt.answer is None]
        written = iter(answer(unanswered) if unanswered else ())
        self._exchanges = []
        for prompt in prompt_set.prompts:
            message = prompt.answer or next(written)
            # A call of a tool would have no result before the next user's turn.
            if not message.get("tool_calls"):
                messages = [*_last_turn(prompt), message]
                self._exchanges.append(_Exchange(prompt.conversation, messages))

    def at(self, depth: int) -> PromptSet:
        """Return the set with each prompt just ``depth`` tokens long, or as it is if longer."""
        prompts = []
        repeating = 0
        for number, prompt in enumerate(self._prompt_set.prompts):
            others = self._others(prompt, number)
            count = self._exchanges_needed(prompt, others, depth)
            deep = self._behind(prompt, others, count)
            if len(deep.ids) > self._reader.max_tokens:
                deep = self._behind(prompt, others, count - 1)
            prompts.append(deep)
            repeating += count > len(others)
        notes = list(self._prompt_set.notes)
        if repeating:
            notes.append(
                f"For --depth {depth}, the earlier turns of {plural(repeating, 'request')} repeat, "
                "as the set has too few others. More requests make a more natural history."
            )
        return replace(self._prompt_set, prompts=prompts, notes=notes)

    def with_copies_at(self, depths: Sequence[int]) -> PromptSet:
        """Return the set's own requests, and then for each depth those that have become longer."""
        prompts = list(self._prompt_set.prompts)
        notes = []
        for depth in depths:
            deep_set = self.at(depth)
            for deep, own in zip(deep_set.prompts, self._prompt_set.prompts, strict=True):
                if deep.ids != own.ids:
                    prompts.append(replace(deep, location=f"{own.location}, at depth {depth}"))
            notes += deep_set.notes
        return replace(self._prompt_set, prompts=prompts, notes=list(dict.fromkeys(notes)))

    def _others(self, prompt: Prompt, number: int) -> list[_Exchange]:
        """The exchanges that may go before a request, in an order of its own.

        An earlier answer to the same question would let the drafter copy the response.
        """
        question = _last_turn(prompt)[0]
        others = [
            exchange
            for exchange in self._exchanges
            if exchange.conversation != prompt.conversation and exchange.messages[0] != question
        ]
        if not others:
            raise UserError(
                f"--depth has no earlier turns for {prompt.location}: the other conversations ask "
                "the same, or are answered only with calls of tools."
            )
        random.Random(f"{self._seed} {number}").shuffle(others)
        return others

    def _exchanges_needed(self, prompt: Prompt, others: Sequence[_Exchange], depth: int) -> int:
        """Search by rendering, since a template may rewrite earlier turns."""

        def tokens(count: int) -> int:
            return len(self._behind(prompt, others, count).ids)

        enough = 1
        while tokens(enough) < depth:
            if enough > depth:
                raise UserError(f"--depth {depth}: the chat template leaves earlier turns out.")
            enough *= 2
        return bisect_left(range(enough), depth, key=tokens)

    def _behind(self, prompt: Prompt, others: Sequence[_Exchange], count: int) -> Prompt:
        system = list(takewhile(lambda message: message["role"] == "system", prompt.messages))
        history = [message for each in islice(cycle(others), count) for message in each.messages]
        messages = [*system, *history, *prompt.messages[len(system) :]]
        try:
            return self._reader.with_messages(prompt, messages)
        except RecordError as error:
            raise UserError(
                f"--depth: {prompt.location} cannot be asked behind earlier turns: {error}"
            ) from None


def _last_turn(prompt: Prompt) -> list[Message]:
    """A request's messages from the user's last one on. There are none if it has no such one."""
    users = [index for index, message in enumerate(prompt.messages) if message["role"] == "user"]
    return prompt.messages[users[-1] :] if users else []
