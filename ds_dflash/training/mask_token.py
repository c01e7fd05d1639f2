"""Choosing the token that fills a block's masked slots."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ds_dflash.errors import UserError

NO_MASK_TOKEN = -1
"""A shape's mask token until one is chosen, which needs the data."""
_PLACEHOLDER_TOKEN = re.compile(r"(reserved|unused|dummy|place.?holder)\D*\d+\W*$", re.IGNORECASE)


def choose_mask_token(
    tokenizer: Any, vocab_size: int, template: object, is_used: Callable[[int], bool]
) -> int:
    """A token that served text will never hold. ``template`` is the chat template to serve with.

    ``is_used`` tells whether a token occurs in the data.
    """
    for token in _mask_candidates(tokenizer, vocab_size, f"{tokenizer.chat_template} {template}"):
        if token < vocab_size and token not in special_token_ids(tokenizer) and not is_used(token):
            return token
    raise UserError(
        "drafter.mask_token_id: the target's embedding has no spare row and no unused special "
        "token, other than tokens that were added for some use. Set it to a token that served "
        "text never holds."
    )


def special_token_ids(tokenizer: Any) -> set[int | None]:
    return {
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        tokenizer.pad_token_id,
        tokenizer.unk_token_id,
    }


def _mask_candidates(tokenizer: Any, vocab_size: int, templates: str) -> Iterator[int]:
    """Tokens that could be the mask token, best first.

    A token that was added for a purpose is not among them, as served text may hold it though the
    data lacks it.
    """
    unused = {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content not in templates
    }
    if tokenizer.mask_token_id in unused:
        yield tokenizer.mask_token_id
    # Rows of the embedding that no token has.
    yield from range(max(tokenizer.get_vocab().values()) + 1, vocab_size)
    highest_first = sorted(unused, reverse=True)
    yield from (token for token in highest_first if _PLACEHOLDER_TOKEN.search(unused[token]))
    # These were made with the vocabulary itself. All that is added later has a higher id.
    yield from (token for token in highest_first if token < tokenizer.vocab_size)
