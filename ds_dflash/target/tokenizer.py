"""Loading the target's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError, explained
from ds_dflash.target.location import locate, refuse_pointer


def load_tokenizer(target: TargetConfig) -> Any:
    """An adapter's own, if it was saved with one."""
    source = locate(target).holder("tokenizer_config.json")
    options = {"revision": source.revision, "trust_remote_code": target.trust_remote_code}
    files = [
        path
        for name in ("tokenizer.json", "tokenizer.model")
        if (path := source.folder / name).is_file()
    ]
    with explained(f"target.model: no tokenizer loads from '{source.name}'", OSError, ValueError):
        for path in files:
            refuse_pointer(path)
            # Into the page cache, since the tokenizer's library reads with the GIL held, which stops the heartbeat.
            path.read_bytes()
        tokenizer = AutoTokenizer.from_pretrained(source.name, **options)
    # With a config but no tokenizer files, transformers builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(
            f"target.model: '{target.model}' has no tokenizer files; save the tokenizer beside the model."
        )
    return tokenizer


def vocabulary_notes(tokenizer: Any, vocab_size: int) -> tuple[str, ...]:
    note = (
        f"The tokenizer has {len(tokenizer):,} tokens, but the target's embedding only {vocab_size:,}. Conversations "
        "with the others are skipped. If you added them, save the resized embedding too."
    )
    return (note,) if len(tokenizer) > vocab_size else ()
