"""Telling one target's weights from another's without reading them all."""

from pathlib import Path

import xxhash
from huggingface_hub import snapshot_download

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError

_SAMPLES, _SAMPLE_BYTES = 256, 4096


def fingerprint(target: TargetConfig) -> str:
    """A hash of the config and of samples from all over each shard. Downloads the weights if need be."""
    patterns = ["config.json"] if target.random_weights else ["config.json", "model*.safetensors"]
    folder = Path(target.model)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(target.model, allow_patterns=patterns))
        except OSError as error:
            raise UserError(f"target.model: cannot download '{target.model}': {error}") from None
    files = sorted(path for pattern in patterns for path in folder.glob(pattern))
    if len(files) < len(patterns):
        raise UserError(f"target.model: '{target.model}' has no safetensors weights, and pickled ones are not loaded.")
    digest = xxhash.xxh3_64()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
