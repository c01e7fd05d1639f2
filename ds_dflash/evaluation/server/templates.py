"""Saying how the prompts that a server renders differ from ours."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.template.chat_template import prompt_ids
from ds_dflash.errors import UserError
from ds_dflash.evaluation.prompts import Prompt
from ds_dflash.evaluation.server.report import Cause
from ds_dflash.images.processor import TEXT_ONLY, ImageProcessor
from ds_dflash.images.table import with_image_ids, without_image_ids

_THINKING_ARGUMENTS: list[dict[str, Any]] = [
    *({name: value} for name in ("enable_thinking", "thinking") for value in (True, False)),
    *({"reasoning_effort": effort} for effort in ("low", "medium", "high")),
]
_THINKING_MARK = re.compile(
    r"</?think>|\[/?THINK\]|/(no_?)?think\b|<\|think\|>|<\|channel>thought|<channel\|>"
    r"|Reasoning: (low|medium|high)"
)
_SHOWN_BEFORE = 3
_SHOWN_AFTER = 12
_QUOTED_LETTERS = 20


def as_served(prompt: Prompt, processor: ImageProcessor) -> Prompt:
    """The prompt with the ids that a server would tell, which are all in the vocabulary."""
    if not prompt.images:
        return prompt
    return replace(prompt, ids=without_image_ids(prompt.ids, processor.facts.token_id).tolist())


def with_servers_ids(prompt: Prompt, theirs: list[int], processor: ImageProcessor) -> Prompt:
    """The prompt as a server has rendered it, for our decoder. Its images must have our sizes."""
    if prompt.images:
        theirs = with_image_ids(theirs, processor.facts.token_id, prompt.images)
    return replace(prompt, ids=theirs)


def prompt_cause(
    pairs: Sequence[tuple[Prompt, list[int]]],
    tokenizer: Any,
    data: DataConfig,
    processor: ImageProcessor = TEXT_ONLY,
) -> Cause | None:
    """Compare each chat's ids with the server's, and name the cause if their texts differ.

    The chats are ``as_served``.
    """
    different = [
        (prompt, theirs)
        for prompt, theirs in pairs
        if theirs != prompt.ids and not _is_same_text(prompt, theirs, tokenizer)
    ]
    if not different and 2 * sum(theirs != prompt.ids for prompt, theirs in pairs) > len(pairs):
        text = "The server has another tokenizer: it cuts most of the prompts into other tokens."
        return Cause("other_target", text)
    if not different:
        return None
    if any(max(theirs, default=0) >= len(tokenizer) for _, theirs in different) or all(
        _is_unreadable(prompt, theirs, tokenizer) for prompt, theirs in pairs
    ):
        return Cause(
            "other_target",
            "The server has another target: read with our tokenizer, its prompt ids do not hold "
            "the requests' text.",
        )
    resized = _image_size_cause(different, processor)
    if resized:
        return resized
    prompt, theirs = different[0]
    finding = f"{len(different):,} of {len(pairs):,} prompts differ from ours"
    where = _where(prompt, theirs, tokenizer)
    if _differs_in_thinking(prompt, theirs, tokenizer, data, processor):
        return Cause(
            "thinking_mode",
            f"The server has another thinking mode: {finding}. Serve in the mode that the drafter "
            "was trained for, and state it with --template-args.",
            where,
        )
    return Cause(
        "template",
        f"The server has another chat template: {finding}. Serve with the template that the "
        "drafter was trained with, or give that one as --chat-template.",
        where,
    )


def tokenizer_notes(pairs: Sequence[tuple[Prompt, list[int]]], tokenizer: Any) -> list[str]:
    """Point out prompts whose text is ours, but which the server cuts into other tokens."""
    count = sum(
        theirs != prompt.ids and _is_same_text(prompt, theirs, tokenizer)
        for prompt, theirs in pairs
    )
    if not count:
        return []
    return [
        f"The server has our template, but cuts {count:,} of {len(pairs):,} prompts into other "
        "tokens. Versions of transformers can differ so."
    ]


def _image_size_cause(
    pairs: Sequence[tuple[Prompt, list[int]]], processor: ImageProcessor
) -> Cause | None:
    counts = [
        (prompt, prompt.ids.count(processor.facts.token_id), ids.count(processor.facts.token_id))
        for prompt, ids in pairs
        if prompt.images
    ]
    different = [(prompt, ours, theirs) for prompt, ours, theirs in counts if ours != theirs]
    if not different:
        return None
    prompt, ours, theirs = different[0]
    return Cause(
        "image_size",
        f"The server gives images other sizes in {len(different):,} of the prompts, so nothing "
        "was compared with our decoder. Start it with the image processor's settings that the "
        "drafter was trained with, and state those with --image-args.",
        f"The images of {prompt.location} have {theirs:,} tokens there and {ours:,} here.",
    )


def _is_same_text(prompt: Prompt, theirs: list[int], tokenizer: Any) -> bool:
    is_known = max(theirs, default=0) < len(tokenizer)
    return is_known and tokenizer.decode(theirs) == tokenizer.decode(prompt.ids)


def _where(prompt: Prompt, theirs: list[int], tokenizer: Any) -> str:
    same = [ours == other for ours, other in zip_longest(prompt.ids, theirs)].index(False)
    shown = slice(max(same - _SHOWN_BEFORE, 0), same + _SHOWN_AFTER)
    their_text = tokenizer.decode(theirs[shown])
    our_text = tokenizer.decode(prompt.ids[shown])
    return (
        f"At token {same:,} of {prompt.location}, the server has {their_text!r} where we have "
        f"{our_text!r}."
    )


def _is_unreadable(prompt: Prompt, theirs: list[int], tokenizer: Any) -> bool:
    start = str(prompt.messages[-1].get("content") or "").strip()[:_QUOTED_LETTERS]
    return start in tokenizer.decode(prompt.ids) and start not in tokenizer.decode(theirs)


def _differs_in_thinking(
    prompt: Prompt, theirs: list[int], tokenizer: Any, data: DataConfig, processor: ImageProcessor
) -> bool:
    """Say whether a thinking argument gives the server's prompt, or only thinking marks differ."""
    for arguments in _THINKING_ARGUMENTS:
        changed = prompt.template_args | arguments
        with suppress(RecordError, UserError):  # The template may refuse another family's.
            ids = prompt_ids(tokenizer, prompt.messages, prompt.tools, data, changed, processor)
            if ids == theirs:
                return True
    our_text, our_marks = _THINKING_MARK.subn("", tokenizer.decode(prompt.ids))
    their_text, their_marks = _THINKING_MARK.subn("", tokenizer.decode(theirs))
    return our_marks != their_marks and our_text.split() == their_text.split()
