"""The EOS tokens that a target lists. A chat template may end a turn with others too."""

from typing import Any

from transformers import GenerationConfig

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import explained
from ds_dflash.target.location import locate, quietly
from ds_dflash.target.outline import read_config

_FILE = "generation_config.json"


def stop_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's and the tokenizer's end-of-sequence tokens."""
    return _both(model.generation_config, tokenizer)


def listed_stop_ids(target: TargetConfig, tokenizer: Any) -> frozenset[int]:
    """The same without the weights."""
    return _both(read_generation_config(target), tokenizer)


def read_generation_config(target: TargetConfig) -> Any:
    """Its file is optional, and transformers then takes it from config.json."""
    settings = locate(target).holder(_FILE).read_json(_FILE)
    with (
        explained(f"target.model: {_FILE} of '{target.model}' is not valid", ValueError, TypeError),
        quietly(),
    ):
        return (
            GenerationConfig.from_dict(settings)
            if settings
            else GenerationConfig.from_model_config(read_config(target))
        )


def _both(generation: Any, tokenizer: Any) -> frozenset[int]:
    listed = generation.eos_token_id
    found = [*(listed if isinstance(listed, list | tuple) else [listed]), tokenizer.eos_token_id]
    return frozenset(token for token in found if token is not None)
