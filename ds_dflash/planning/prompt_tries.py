"""What the target decodes to write ``data.synthetic_prompts``, as generation/synthetic/ asks it."""

import math

from ds_dflash.planning.corpus import Corpus

BROAD_TURNS = 1.375
"""The mean number of user turns in a prompt that has no examples to go by."""

_NEW_SHARE = 0.85
"""The share of tries that give a new prompt."""
_EXAMPLES_SHOWN = 3
_ANSWER_TOKENS = 128
"""A follow-up is written after this much of an answer."""
_LONGEST_TO_MEAN = 3
"""A try is given up at about this many times the mean length."""


def tries_for(prompts: Corpus, has_examples: bool) -> Corpus:
    """The tries that give these ``prompts``. What a try writes stands for its response."""
    user_tokens = prompts.user_tokens or prompts.prompt_tokens
    shown = max(prompts.prompt_tokens - user_tokens, 1)
    if has_examples:
        shown += _EXAMPLES_SHOWN * user_tokens / prompts.turns
    follow_ups = max(prompts.turns - 1, 0)
    written = user_tokens + follow_ups * _ANSWER_TOKENS
    return Corpus(
        conversations=math.ceil(prompts.conversations / _NEW_SHARE),
        prompt_tokens=shown,
        response_tokens=written,
        max_response_tokens=_LONGEST_TO_MEAN * written,
        turns=1 + 2 * follow_ups,
    )
