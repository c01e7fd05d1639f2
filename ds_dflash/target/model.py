"""The frozen target model: what is known of it, and the ways to load it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.config.models import Precision, TargetConfig
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.target.causal_lm import load_whole
from ds_dflash.target.facts import TargetFacts, read_facts
from ds_dflash.target.file_hashes import config_hash
from ds_dflash.target.merged import save_merged
from ds_dflash.target.outline import decodable_tokens, read_config, require_decodable, skeleton
from ds_dflash.target.parts import load_ends
from ds_dflash.target.stage import Stage
from ds_dflash.target.stop_tokens import listed_stop_ids
from ds_dflash.target.tokenizer import load_tokenizer, vocabulary_notes
from ds_dflash.target.weights import TargetWeights, fingerprint, inspect_weights


class Target:
    """Each thing is read when it is first asked for. Only the ``load`` methods load weights."""

    def __init__(self, config: TargetConfig) -> None:
        self.config = config

    @cached_property
    def hf_config(self) -> Any:
        """The transformers config."""
        return read_config(self.config)

    @cached_property
    def facts(self) -> TargetFacts:
        """Its sizes. Raises ``UserError`` if no drafter can be trained for it."""
        return read_facts(self.config)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.config)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Those of its generation config and its tokenizer. A chat template may add others."""
        return listed_stop_ids(self.config, self.tokenizer)

    def max_context_tokens(self, served: bool = False) -> int | None:
        """The longest context that our engine can decode, or a server if ``served``."""
        return decodable_tokens(self.hf_config, served)

    def require_decodable(self) -> None:
        """Raise ``UserError`` if our engine cannot decode with it."""
        require_decodable(skeleton(self.config, self.hf_config))

    def check_weights(self) -> tuple[str, ...]:
        """Refuse weights that would not load, from their headers. Returns notes for the user."""
        return inspect_weights(self.config)

    def require_weights(self) -> None:
        """Like ``check_weights``, but a folder without weights is an error too."""
        TargetWeights(self.config).check()

    def check_vocabulary(self) -> tuple[str, ...]:
        """Return a note if the tokenizer has tokens that the embedding lacks."""
        return vocabulary_notes(self.tokenizer, self.facts.vocab_size)

    def config_hash(self) -> str:
        """A hash of all that defines the target but its weights, which need not be here."""
        return config_hash(self.config)

    def save_merged(self, folder: Path) -> None:
        """Save it as a plain model: dequantised, and with its adapter merged."""
        save_merged(self.config, folder)

    def fingerprint(self, cache: Path | None) -> str:
        """A hash that differs for any change of the target. It downloads the weights."""
        return fingerprint(self.config, cache)

    def with_random_weights(self) -> "Target":
        """A model of the same shape for timing, for which no weights are downloaded."""
        return Target(self.config.model_copy(update={"random_weights": True}))

    def load(self, device: torch.device, precision: Precision) -> Any:
        """The whole transformers model, to decode with."""
        return load_whole(self.config, device, DTYPES[precision], fp8=precision == "fp8")

    def load_stage(
        self,
        layers: range,
        taps: Sequence[int],
        head: bool,
        precision: Precision,
        device: torch.device,
        compiler: Compiler,
    ) -> Stage:
        """Some layers, to run on packed rows."""
        config = self.config.model_copy(update={"precision": precision})
        return Stage(config, layers, taps, head, device, compiler, compiler.sparse)

    def load_embedding_and_head(
        self, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The two matrices [vocabulary, hidden] that a drafter shares."""
        return load_ends(self.config, dtype, device)
