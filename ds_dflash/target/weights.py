"""A target's stored weights: where they are, which they are, and reading them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers.utils import logging

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError, explained

# The formats that transformers can expand while it loads, with no kernel package.
_EXPANDABLE = ("fp8", "mxfp4")
_SHARDS = "model*.safetensors"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def local_folder(target: TargetConfig) -> Path:
    """The folder with the config and, unless they are to be random, the weights. Downloads them if need be."""
    folder = Path(target.model)
    if not folder.is_dir():
        weights = [] if target.random_weights else [_SHARDS, "model.safetensors.index.json"]
        with explained(f"target.model: cannot download '{target.model}'", OSError):
            folder = Path(snapshot_download(target.model, allow_patterns=["*config.json", *weights]))
    if not target.random_weights and not any(folder.glob(_SHARDS)):
        raise UserError(f"target.model: '{target.model}' has no safetensors weights, and pickled ones can run code.")
    return folder


def fingerprint(target: TargetConfig) -> str:
    """A hash of the config and of samples from all over each shard, so that not all need be read."""
    folder, digest = local_folder(target), xxhash.xxh3_64()
    for path in [folder / "config.json", *([] if target.random_weights else sorted(folder.glob(_SHARDS)))]:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def read_weights(model_class: Any, source: Path | str, config: Any, **options: Any) -> Any:
    """``from_pretrained``, but with quantised weights expanded, no pickles, and no missing weight made up."""
    config = copy.deepcopy(config)
    if stored := getattr(config, "quantization_config", None):
        if (method := stored.get("quant_method")) not in _EXPANDABLE:
            raise UserError(
                f"target.model: '{source}' is quantised with {method}, which cannot be loaded; "
                f"name the unquantised model, or one whose quant_method is {' or '.join(_EXPANDABLE)}."
            )
        config.quantization_config = {**stored, "dequantize": True}
    remedy = "They must be whole safetensors files, since pickled ones can run code."
    with explained(f"target.model: no weights load from '{source}'", OSError, SafetensorError, remedy=remedy), _quiet():
        model, report = model_class.from_pretrained(
            source, config=config, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"target.model: the checkpoint '{source}' lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}; download or save it again."
        )
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would list every weight that was left unread on purpose, and draw a bar for each layer."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
