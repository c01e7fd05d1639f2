"""``Target``, through which the rest of the package reads, checks and loads the target model."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from ds_dflash.compiler import Compiler
from ds_dflash.config.models import Precision, TargetConfig
from ds_dflash.device import DTYPES, asks_for_cpu
from ds_dflash.errors import UserError
from ds_dflash.images.processor import ImageProcessor, ProcessorFacts
from ds_dflash.images.table import ImageTable
from ds_dflash.target.architecture import (
    build_meta_model,
    decodable_tokens,
    read_hf_config,
    require_decodable,
    widest_head_dim,
)
from ds_dflash.target.facts import TargetFacts, facts_of
from ds_dflash.target.file_hashes import config_hash, full_hash, sampled_hash
from ds_dflash.target.image_rules import ImageRules, load_processor, processor_hash, why_no_images
from ds_dflash.target.loading import PartLoader, load_tower, load_whole, require_gpu_memory
from ds_dflash.target.location import (
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TargetFiles,
    as_target_error,
    locate,
    quiet_transformers,
    refuse_lfs_pointer,
    target_error,
)
from ds_dflash.target.merged import write_merged
from ds_dflash.target.past_facts import require_past
from ds_dflash.target.shards import require_any_file, shard_names
from ds_dflash.target.stage import Stage
from ds_dflash.target.tower import keep_only_tower
from ds_dflash.target.vision import Vision
from ds_dflash.target.vision_check import check_vision
from ds_dflash.target.weights import TargetWeights

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


class Target:
    """The frozen model that a drafter is trained for.

    Each property is read on first use and then shared, so callers must not change what they get.
    Only the ``load`` methods, ``fingerprint`` and ``save_merged`` download or read weights.
    """

    def __init__(self, config: TargetConfig) -> None:
        self.config = config

    # What the target's config and tokenizer files say

    @cached_property
    def hf_config(self) -> Any:
        """The transformers config. For an adapter it is the base's, with any added tokens."""
        return read_hf_config(self._files, self.config.trust_remote_code)

    @cached_property
    def facts(self) -> TargetFacts:
        """Its sizes. Raises ``UserError`` if no drafter can be trained for it."""
        meta_model = build_meta_model(self.config, self.hf_config)
        adapter_base = self._files.base.name if self._files.adapter else None
        return facts_of(meta_model, self.hf_config.model_type, adapter_base)

    @cached_property
    def widest_head_dim(self) -> int:
        """The size of its widest attention head, which need not be in the first layer."""
        return widest_head_dim(build_meta_model(self.config, self.hf_config))

    @cached_property
    def tokenizer(self) -> Any:
        """Its tokenizer. An adapter that was saved with one uses that."""
        location = self._files.location_of(TOKENIZER_CONFIG)
        with as_target_error(f"no tokenizer loads from '{location.name}'", OSError, ValueError):
            for name in filter(location.has, ("tokenizer.json", "tokenizer.model")):
                refuse_lfs_pointer(location.folder / name)
                # This fills the page cache. The tokenizer's library reads with the GIL held,
                # which on slow storage would stop a rank's heartbeat.
                (location.folder / name).read_bytes()
            tokenizer = AutoTokenizer.from_pretrained(
                location.pretrained_name,
                revision=location.revision,
                trust_remote_code=self.config.trust_remote_code,
            )
        # Without tokenizer files, transformers builds a tokenizer that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise target_error(
                f"'{self.config.model}' has no tokenizer files; save the tokenizer beside the "
                "model."
            )
        return tokenizer

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The EOS tokens of its generation config and tokenizer. A chat template may add others."""
        listed = self._generation_config.eos_token_id
        if not isinstance(listed, list | tuple):
            listed = [listed]
        ids = [*listed, self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None)

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        """The values that its generation config sets. An adapter that has one uses its own."""
        settings = self._generation_config.to_diff_dict()
        return {name: value for name, value in settings.items() if value is not None}

    @cached_property
    def image_processor(self) -> ImageProcessor:
        """What prepares images for it. One that takes none refuses each, and says why."""
        return ImageProcessor(self._load_processor)

    def max_context_tokens(self, served: bool = False) -> int | None:
        """The longest context that our decoding engine takes, or a server if ``served``."""
        return decodable_tokens(self.hf_config, served)

    # Checks, which need no weights

    def require_decodable(self) -> None:
        """Raise ``UserError`` if our decoding engine cannot run this model."""
        require_decodable(build_meta_model(self.config, self.hf_config))

    def refuse_cpu_fallback(self) -> None:
        """On a machine without a GPU, refuse a large target unless the user chose the CPU."""
        if asks_for_cpu() or not self.facts.is_slow_on_cpu:
            return
        raise UserError(
            f"torch {torch.__version__} sees no GPU, and on a CPU a target of "
            f"{self.facts.parameters / 1e9:.1f} billion parameters can take days. If this machine "
            "has a GPU, check its driver, CUDA_VISIBLE_DEVICES, and that torch is a CUDA build. To "
            "use the CPU all the same, set DS_ACCELERATOR=cpu."
        )

    def require_long_conversations(self) -> None:
        """Raise ``UserError`` if a stage could not keep a conversation's past between rows."""
        require_past(build_meta_model(self.config, self.hf_config))

    def require_weights(self) -> None:
        """Refuse weights that are missing or would not load. Only the files' headers are read."""
        self._list_weights().check()

    def require_tower(self) -> None:
        """Refuse a vision encoder that would not load. Only the files' headers are read."""
        if not (self.config.random_weights or self._has_no_weights()):
            meta = torch.device("meta")
            self._list_weights().load_multimodal(torch.bfloat16, meta, keep_only_tower)

    def check_weights(self) -> tuple[str, ...]:
        """Refuse weights that would not load, and return notes for the user.

        Only the files' headers are read. A folder with no weights at all gets only a note, so that
        a run can be planned before they are there.
        """
        if self.config.random_weights:
            return ()
        if self._has_no_weights():
            return (f"'{self._files.base.name}' has no weights here. A launch needs them.",)
        weights = self._list_weights()
        weights.check()
        return weights.notes()

    def check_vocabulary(self) -> tuple[str, ...]:
        """Return a note if the tokenizer has tokens that the embedding lacks."""
        if len(self.tokenizer) <= self.facts.vocab_size:
            return ()
        note = (
            f"The tokenizer has {len(self.tokenizer):,} tokens, but the target's embedding only "
            f"{self.facts.vocab_size:,}. Conversations with the others are skipped. If you added "
            "them, save the resized embedding too."
        )
        return (note,)

    # Hashes, by which a resumed run knows that it has the same target

    def config_hash(self) -> str:
        """A hash of all that defines the target but its weights, which are not downloaded."""
        return config_hash(self._files)

    def processor_hash(self) -> str:
        """A hash of the files that say how images are resized."""
        return processor_hash(self._files)

    def fingerprint(self, cache: Path | None) -> str:
        """A hash that differs for any change of the target. ``cache`` keeps large files' hashes.

        It starts with the fingerprint of earlier releases, so that what they stored is recognised.
        """
        files = self._files
        self._download_weights()
        if not self.config.random_weights:
            require_any_file(files.base, shard_names(files.base))
        earlier = sampled_hash(files, self.config.random_weights)
        return f"{earlier}-{full_hash(self.config, files, cache)}"

    # Weights

    def with_random_weights(self) -> "Target":
        """A target of the same shape for timing, for which no weights are downloaded."""
        return Target(self.config.model_copy(update={"random_weights": True}))

    def load(self, device: torch.device, precision: Precision) -> Any:
        """Load the whole transformers model on one device, to decode with."""
        weights = self._list_weights()
        if device.type == "cuda":
            weight_bytes = weights.meta_model.num_parameters() * DTYPES[precision].itemsize
            free_bytes, _ = torch.cuda.mem_get_info(device)
            require_gpu_memory(self.config.model, weight_bytes, free_bytes)
        weights.check()
        self._download_weights()
        model = load_whole(weights, device, precision)
        if not self.config.random_weights:
            model.generation_config = copy.deepcopy(self._generation_config)
        return model

    def load_stage(
        self,
        layers: range,
        taps: Sequence[int],
        head: bool,
        precision: Precision,
        device: torch.device,
        compiler: Compiler,
        vision: Vision | None = None,
    ) -> Stage:
        """Load some layers as a pipeline stage that runs on packed rows.

        ``taps`` are the indices of the tapped layers. ``head`` says whether to load the LM head.
        Rows with images need a ``vision``.
        """
        loader = self.part_loader(DTYPES[precision], device)
        return Stage(loader, layers, taps, head, precision, compiler, vision)

    def load_vision(
        self, table: ImageTable, precision: Precision, device: torch.device, first_layer: int = 0
    ) -> Vision:
        """Load what shows a ``table``'s images to the layers from ``first_layer`` on."""
        rules = ImageRules.of(self.hf_config)
        tower = None
        if first_layer == 0 or first_layer < rules.fed_layers:
            self._download_weights()
            tower = load_tower(self._list_weights(), DTYPES[precision], device)
            check_vision(rules, self.image_processor, tower)
        return Vision(rules, self.image_processor, table, tower)

    def load_embedding_and_head(
        self, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Load the two matrices [vocabulary, hidden] that a drafter shares.

        The head is on ``device``. The embedding stays on the host, as a step needs little of it.
        """
        model = self.part_loader(dtype, device).load_without_layers(embedding=True, head=True)
        embedding = model.get_input_embeddings().weight.data.cpu()
        head = model.get_output_embeddings().weight.data.to(device)
        return embedding, head

    def part_loader(self, dtype: torch.dtype, device: torch.device) -> PartLoader:
        """Download the weights, and return a loader for single layers, the embedding or head."""
        self._download_weights()
        return PartLoader(self._list_weights(), dtype, device)

    def save_merged(self, folder: Path) -> None:
        """Save it in a new folder as a plain model: dequantised, and with its adapter merged."""
        if folder.exists():
            raise UserError(f"{folder} exists already; name a new folder.")
        weights = self._list_weights()
        weights.check()
        self._download_weights()
        write_merged(folder, weights, self._files.base, self._generation_config, self.tokenizer)

    @cached_property
    def _files(self) -> TargetFiles:
        return locate(self.config)

    @cached_property
    def _generation_config(self) -> Any:
        settings = self._files.location_of(GENERATION_CONFIG).read_json(GENERATION_CONFIG)
        problem = f"{GENERATION_CONFIG} of '{self.config.model}' is not valid"
        with as_target_error(problem, ValueError, TypeError), quiet_transformers():
            if settings:
                return GenerationConfig.from_dict(settings)
            # The file is optional, and transformers then takes these settings from config.json.
            return GenerationConfig.from_model_config(self.hf_config)

    def _load_processor(self) -> ProcessorFacts | str:
        problem = why_no_images(self.hf_config, self._files)
        arguments = self.config.image_args or {}
        return problem or load_processor(self.hf_config, self._files, self.tokenizer, arguments)

    def _has_no_weights(self) -> bool:
        base = self._files.base
        if not base.is_local:
            return False
        return {path.suffix for path in base.folder.iterdir()}.isdisjoint(_WEIGHT_SUFFIXES)

    def _list_weights(self) -> TargetWeights:
        # Not cached, since it keeps every shard open that it has read from.
        return TargetWeights(self.config, self._files, self.hf_config)

    def _download_weights(self) -> None:
        if self.config.random_weights:
            return
        files = self._files
        if files.adapter:
            files.adapter.fetch([ADAPTER_WEIGHTS])
        files.base.fetch(shard_names(files.base))
