"""From the user's file to the token ids of its prompts."""

from dataclasses import dataclass
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRow, Conversation, RowError
from ds_dflash.data.conversations.read import read_conversations
from ds_dflash.data.rows.chat_template import encode, prompt_ids, tokenizer_id
from ds_dflash.errors import UserError


@dataclass(frozen=True)
class PromptSet:
    ids: list[list[int]]
    locations: list[str]
    categories: list[str | None]
    notes: list[str]
    """On rows that were skipped, or taken as plain text."""


def read_prompts(*arguments: Any, **named: Any) -> tuple[list[list[int]], list[str]]:
    """The ids and the notes of ``read_prompt_set``."""
    found = read_prompt_set(*arguments, **named)
    return found.ids, found.notes


def read_prompt_set(
    source: str, data: DataConfig, tokenizer: Any, vocab_size: int, longest: int, limit: int | None
) -> PromptSet:
    """The first ``limit`` usable prompts."""
    prompts, locations, categories = [], [], []
    skipped, plain, first = 0, 0, ""
    vocabulary = tokenizer_id(tokenizer)
    for row in read_conversations(source, data):
        try:
            if isinstance(row, BadRow):
                raise RowError(row.reason)
            if row.input_ids is not None and row.tokenizer not in (None, vocabulary):
                raise RowError("its token ids are another tokenizer's")
            prompts.append(_checked(_prompt(row, tokenizer, data), vocab_size, longest))
            locations.append(row.location)
            categories.append(row.category)
            plain += row.text is not None
        except RowError as error:
            skipped, first = skipped + 1, first or f"{row.location}: {str(error).rstrip('.')}."
        if len(prompts) == limit:
            break
    if not prompts:
        raise UserError(
            f"No row of {source} gives a prompt. The first: {first}" if skipped else f"{source} has no rows."
        )
    notes = [f"Rows skipped: {skipped:,}. The first: {first}"] if skipped else []
    if plain:
        notes.append(
            f"Prompts continued as plain text, with no chat template: {plain:,}. To have them answered as chats,"
            ' give a .jsonl file with rows such as {"prompt": "..."}.'
        )
    return PromptSet(prompts, locations, categories, notes)


def _prompt(row: Conversation, tokenizer: Any, data: DataConfig) -> list[int]:
    """A chat up to its first user turn, ids up to the first supervised one, or a whole text."""
    if row.input_ids is not None:
        return row.input_ids[: row.loss_mask.index(True)] if row.loss_mask and any(row.loss_mask) else row.input_ids
    if row.text is not None:
        return encode(tokenizer, [row.text], special_tokens=True)[0]
    roles = [message["role"] for message in row.messages]
    if "user" not in roles:
        raise RowError("it has no user turn to answer")
    return prompt_ids(tokenizer, row.messages[: roles.index("user") + 1], row.tools, data)


def _checked(prompt: list[int], vocab_size: int, longest: int) -> list[int]:
    if not prompt:
        raise RowError("its prompt has no tokens")
    if len(prompt) > longest:
        raise RowError(f"its {len(prompt):,} tokens leave no room for --max-new-tokens in the target's context")
    if not 0 <= min(prompt) <= max(prompt) < vocab_size:
        raise RowError(f"it has token ids outside the target's vocabulary of {vocab_size:,}")
    return prompt
