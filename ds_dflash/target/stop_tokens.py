"""The EOS tokens that a target lists. A chat template may end a turn with others too."""

from typing import Any

from transformers import GenerationConfig

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.facts import read_config


def stop_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's and the tokenizer's end-of-sequence tokens."""
    return _both(model.generation_config, tokenizer)


def listed_stop_ids(target: TargetConfig, tokenizer: Any) -> frozenset[int]:
    """The same without the weights."""
    try:
        return _both(GenerationConfig.from_pretrained(target.model), tokenizer)
    except OSError:
        # The file is optional, and transformers then takes them from config.json.
        return _both(GenerationConfig.from_model_config(read_config(target)), tokenizer)


def _both(generation: Any, tokenizer: Any) -> frozenset[int]:
    listed = generation.eos_token_id
    found = [*(listed if isinstance(listed, list | tuple) else [listed]), tokenizer.eos_token_id]
    return frozenset(token for token in found if token is not None)
