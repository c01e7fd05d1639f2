"""Loading the target's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError, explained
from ds_dflash.target.location import locate


def load_tokenizer(target: TargetConfig) -> Any:
    """An adapter's own, if it was saved with one."""
    source = locate(target).holder("tokenizer_config.json")
    options = {"revision": source.revision, "trust_remote_code": target.trust_remote_code}
    with explained(f"target.model: no tokenizer loads from '{source.name}'", OSError, ValueError):
        tokenizer = AutoTokenizer.from_pretrained(source.name, **options)
    # With a config but no tokenizer files, transformers builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"target.model: '{target.model}' has no tokenizer files; save the tokenizer beside the model.")
    return tokenizer
