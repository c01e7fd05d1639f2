"""Tokenising text that repeats, as each prompt of a chat repeats the one before.

A tokenizer finds its added tokens first, and treats the text between them separately. So text can be cut before such
a token, and each piece be tokenised once, with the same ids as the whole.
"""

import json
import re
from collections.abc import Callable
from itertools import chain, pairwise
from typing import Any

from ds_dflash.data.rows.chat_template import encode

_REMEMBERED_CHARS = 200_000


class PieceEncoder:
    def __init__(self, tokenizer: Any, template_source: str) -> None:
        from transformers import (
            PreTrainedTokenizerFast,  # Not at the top, where it would slow every command's start.
        )

        self._encode: Callable[[str], list[int]] = lambda text: encode(tokenizer, [text])[0]
        cuts = []
        # What a tokenizer's own Python code does with a text cannot be known.
        steps = ("__call__", "_encode_plus")
        if all(
            getattr(type(tokenizer), step, None) is getattr(PreTrainedTokenizerFast, step)
            for step in steps
        ):
            self._encode(
                ""
            )  # clears the padding and truncation that the last caller left in the backend
            # It keeps no offsets, which makes it about twice as fast as the call through transformers.
            fast = tokenizer.backend_tokenizer.encode_batch_fast
            self._encode = lambda text: fast([text], add_special_tokens=False)[0].ids
            cuts = _cuts(tokenizer, template_source)
        self._cut = re.compile("|".join(map(re.escape, cuts)) or "(?!)")
        self._known: dict[str, list[int]] = {}
        self._chars = 0

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._piece, self._split(text))))

    def open_end(self, text: str) -> str:
        """The last piece: the only one whose ids can change if more text follows."""
        return self._split(text)[-1]

    def trim(self) -> None:
        """Bound the memory. Call it between chats, so that none is tokenised twice."""
        if self._chars > _REMEMBERED_CHARS:
            self._known, self._chars = {}, 0

    def _split(self, text: str) -> list[str]:
        starts = [match.start() for match in self._cut.finditer(text)]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]

    def _piece(self, text: str) -> list[int]:
        if (ids := self._known.get(text)) is None:
            ids = self._known[text] = self._encode(text)
            self._chars += len(text)
        return ids


def _cuts(tokenizer: Any, template_source: str) -> list[str]:
    """The template's tokens that are found wherever their text stands, and leave the text before them alone."""
    backend = tokenizer.backend_tokenizer
    if backend.encode_special_tokens:
        return []
    added = backend.get_added_tokens_decoder().values()
    texts = [token.content for token in added]
    normalises = (
        backend.normalizer
        and json.loads(backend.normalizer.__getstate__()).get("normalizers") != []
    )
    return [
        token.content
        for token in added
        if token.content in template_source
        or token.content in (tokenizer.bos_token, tokenizer.eos_token)
        if not (token.lstrip or token.single_word or (token.normalized and normalises))
        # Its neighbour may swallow spaces, or need a word to end there.
        if token.content[0] in "<["
        if not any(
            _overlap(token.content, other) or _overlap(other, token.content) for other in texts
        )
    ]


def _overlap(first: str, second: str) -> bool:
    """Whether ``second`` can start inside ``first``, other than as the very same token."""
    start = first.find(second[0], first == second)
    while start >= 0 and not second.startswith(first[start : start + len(second)]):
        start = first.find(second[0], start + 1)
    return start >= 0
