"""The marks that the target writes around an answer, and the tokens with which it ends a turn, by its chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.answer_text import Answers
from ds_dflash.data.rows.chat_template import Template, TemplateRejection, encode
from ds_dflash.data.rows.marks import QUESTION, REASONING, TAG, TEXT, probe_call
from ds_dflash.errors import UserError, reason


@dataclass(frozen=True)
class AnswerForm:
    """An answer is its reasoning between the tags, if it has any; the head; the content; the tail; and an end."""

    head: str = ""
    tail: str = ""
    reasoning_tags: tuple[tuple[str, str], ...] = ()
    end_ids: frozenset[int] = frozenset()
    notes: tuple[str, ...] = ()

    def turn(self, ids: list[int]) -> list[int]:
        """The ids up to the first that ends the turn, with it."""
        if self.end_ids.isdisjoint(ids[:-1]):
            return ids
        return ids[: 1 + next(index for index, token in enumerate(ids) if token in self.end_ids)]


def read_answer_form(tokenizer: Any, config: DataConfig) -> AnswerForm:
    """Found by asking what training would supervise for a plain answer, one with reasoning, and a tool call."""
    template = Template(tokenizer, config)
    if not template.source:
        return AnswerForm()
    answers, controls = Answers(template, tokenizer), set(tokenizer.get_added_vocab().values())

    def written(content: str, **more: Any) -> str:
        message: Message = {"role": "assistant", "content": content, **more}
        return answers.text([QUESTION], message, None, prompt).written

    try:
        prompt = template.render([QUESTION], None, prompt=True)
        plain, reasoned = written(TEXT), written(TEXT, reasoning_content=REASONING)
    except (TemplateRejection, UserError) as error:
        return AnswerForm(
            notes=(
                f"Only the listed EOS tokens end a turn, since a trial chat fails: {reason(error)}.",
            )
        )
    head, _, ending = plain.partition(TEXT)
    texts = [ending, reasoned.replace(TEXT, "")]
    with suppress(TemplateRejection):  # by a template with no tool use
        texts.append(written("", tool_calls=[probe_call()]))
    samples = [ids for ids in encode(tokenizer, texts) if ids]
    ends = {ids[-1] for ids in samples}
    if not head.replace("</think>", "").strip() and not answers.ends.between_turns.startswith(
        ending
    ):
        # OLMo's closes only the last answer with the EOS, so a model may have learnt either ending.
        ends.update(encode(tokenizer, [answers.ends.between_turns])[0][:1])
    # A token that also stands inside a turn, as between reasoning and content, cannot end it.
    ends = (ends & controls) - {token for ids in samples for token in ids[:-1]}
    for end in tokenizer.convert_ids_to_tokens(sorted(ends)):
        ending = ending.removesuffix(end)
    opening, found, closing = reasoned.partition(TEXT)[0].partition(REASONING)
    tags = opening.strip(), closing.removesuffix(head).strip()
    opened = re.findall(TAG, prompt)[-1:]
    closed = re.search(TAG, closing)
    if found and not opening.strip() and opened and closed and closed[0] != "</think>":
        # The prompt opens the reasoning, with a mark of this template's own.
        tags = opened[0], closed[0]
        head = closing[closed.end() :]
    return AnswerForm(head, ending, (tags,) if found and all(tags) else (), frozenset(ends))
