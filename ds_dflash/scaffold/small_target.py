"""The settings that ``init`` proposes for a small target on GPUs, apart from the drafter's sizes.

docs/recipes.md has the reasons.
"""

import math
from collections.abc import Iterator

from ds_dflash.config.schema import RunConfig
from ds_dflash.generation.synthetic.methods import MENTIONS_REASONING
from ds_dflash.planning.memory import DecodingMemory
from ds_dflash.scaffold.config_file import Suggestion
from ds_dflash.target.model import Target
from ds_dflash.training.defaults import EPOCHS

_ROW_TOKENS = 8192
_NEW_TOKENS = 2048
"""With less, a loop would be cut off before it is found, and so be trained on."""
_FEWEST_EPOCHS = 3
_PROMPTS_SEEN = 24_000
"""The epochs fall only so far that training sees this many, so more prompts never shorten it."""
_LARGE_CACHE_BYTES = 128 * 1024
"""For each token. A full batch of usual responses then outgrows a GPU of 80 GB."""


def suggest_settings(asked: RunConfig, target: Target, chat_template: str) -> Iterator[Suggestion]:
    comment = "with shorter rows, so small a target leaves the GPU waiting for the CPU"
    yield Suggestion("data.row_tokens", _ROW_TOKENS, comment)
    if asked.data.has_real_data:
        return
    prompts = asked.data.synthetic_prompts or 0
    # Reasoning is long.
    if not MENTIONS_REASONING.search(chat_template):
        comment = "few answers to the target's own prompts are longer, and the job waits for those"
        yield Suggestion("generate.max_new_tokens", _NEW_TOKENS, comment)
    if prompts * EPOCHS > _PROMPTS_SEEN and not asked.train.max_steps:
        epochs = max(math.ceil(10 * _PROMPTS_SEEN / prompts) / 10, _FEWEST_EPOCHS)
        comment = "more prompts help more than more epochs; this also bounds any train.max_steps"
        yield Suggestion("train.epochs", epochs, comment)
    writes_in_bf16 = asked.target_precision == "bf16" and not asked.generate.endpoint
    if writes_in_bf16 and DecodingMemory.of(asked, target).per_token >= _LARGE_CACHE_BYTES:
        comment = "writing mostly reads this target's KV cache; training and the proof stay in bf16"
        yield Suggestion("generate.fp8_cache", "always", comment)
