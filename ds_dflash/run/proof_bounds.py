"""What keeps the proof's time and memory bounded, however deep the held-out prompts are."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from ds_dflash.evaluation.comparison import Comparison

TIMED_TOKENS = {"cuda": 2**18, "cpu": 2**14}
"""The most tokens in the contexts of a timed batch, which each timing must prefill."""
MEAN_PROMPT_TOKENS = 4096
"""The proof's prompts have about so many tokens at most, for each of ``proof.max_prompts``."""
_SHORTEST_CONTEXT = 512
"""If the memory does not hold this many tokens, the prompts' depth is not what fills it."""


def within_budget(prompts: Sequence[list[int]], max_prompts: int) -> list[list[int]]:
    """Take prompts from a shuffled sample until their tokens have used up the budget.

    None is passed over for being long, as that would favour shallow ones.
    """
    budget = max_prompts * MEAN_PROMPT_TOKENS
    spent = accumulate(map(len, prompts), initial=0)
    return [prompt for prompt, before in zip(prompts, spent, strict=False) if before < budget]


def shallower(comparison: Comparison) -> Comparison | None:
    """Return the comparison with half the context, and the prompts that fit it, if any do."""
    context = max(comparison.longest_sequence // 2, _SHORTEST_CONTEXT)
    # A response needs room for two tokens.
    kept = [index for index, prompt in enumerate(comparison.prompts) if len(prompt) <= context - 2]
    if context >= comparison.longest_sequence or not kept:
        return None
    return replace(
        comparison,
        prompts=[comparison.prompts[index] for index in kept],
        conversations=[comparison.conversations[index] for index in kept],
        context_tokens=context,
    )
