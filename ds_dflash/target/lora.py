"""Merging a LoRA adapter, as peft saves it, into its base. A weight is merged when it is read."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_dflash.target.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Location, target_error
from ds_dflash.target.shards import Derived, RowReader, Stored, Unreadable, Weight, list_tensors

MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload, and name the saved model."

_UPDATE_NAME = re.compile(
    r"(?P<module>.+)\.(?P<key>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|token_adapter\.\w+_delta)"
)
"""Matches a tensor that changes a module's weight. An adapter's other tensors replace weights."""
_TRAINED_TOKENS = "token_adapter.trainable_tokens_delta"
"""peft's key for the embedding rows that it trained for ``trainable_token_indices``."""
_PEFT_WRAPPERS = re.compile(
    r"^base_model\.model\.|\b(token_adapter\.)?base_layer\.|\bmodules_to_save\."
)
"""Matches what peft's wrapper modules add to a tensor's name in the base model."""
_TOWER = re.compile("vision|visual|audio|projector|connector")
"""Matches the tensors of a multimodal model's vision or audio encoder, its *towers*."""
_SUPPORTED_LORA_OPTIONS = (
    "use_rslora",
    "use_dora",
    "eva_config",
    "megatron_config",
    "runtime_config",
)
_UNMERGEABLE_SETTINGS = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "fan_in_fan_out",
)
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""Other initialisations, such as PiSSA, also change the base's weights, and do not save that."""

_Update = dict[str, Stored]
"""The tensors that change one module, by keys such as ``lora_A.weight``."""


def path_in_text_model(name: str) -> str:
    """Strip the prefixes that differ between model classes and between transformers versions."""
    return re.sub(r"^((model|language_model)\.)+", "", name)


def _top_module(name: str) -> str:
    """The part of the text model that a tensor belongs to, such as ``layers.3`` or ``norm``."""
    return re.split(r"\.(?=\D)", path_in_text_model(name))[0]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's config, and its tensors under the names of the base's modules."""

    settings: dict[str, Any]
    tensors: dict[str, Stored]

    @classmethod
    def read(cls, location: Location) -> "Adapter":
        """Read the config and list the tensors. Refuses an adapter that we cannot merge."""
        settings = location.read_json(ADAPTER_CONFIG)
        problem = _why_unsupported(settings)
        if problem:
            raise target_error(f"the adapter '{location.name}' {problem}")
        stored, _ = list_tensors(location, [ADAPTER_WEIGHTS])
        tensors = {
            _PEFT_WRAPPERS.sub("", name): tensor
            for name, tensor in stored.items()
            # Beside a module that it trained whole, peft may save the one that it no longer runs.
            if ".original_module." not in name
        }
        return cls(settings, tensors)

    def changes(self, module: str) -> bool:
        """Whether the adapter has a tensor for this module of the text model."""
        return any(path_in_text_model(name).startswith(f"{module}.") for name in self.tensors)

    @property
    def changes_a_tower(self) -> bool:
        return any(_TOWER.search(name) for name in self.tensors)

    def unmatched_tensors(self, base: dict[str, Weight]) -> list[str]:
        """The names of the adapter's tensors for layers that the base lacks.

        Those of a vision or audio tower are not counted, as their names vary.
        """
        known = {_top_module(name) for name in base} | {"lm_head"}
        return [
            name
            for name in self.tensors
            if _top_module(name) not in known and not _TOWER.search(name)
        ]

    def omits_last_layer(self, num_layers: int) -> bool:
        """Whether the adapter skips the base's last layer, though its config selects no layers.

        That suggests that it was trained for a smaller base.
        """
        modules = str(self.settings.get("target_modules"))
        if self.settings.get("layers_to_transform") or re.search(r"\d", modules):
            return False
        adapted = {_top_module(name) for name in self.tensors}
        return "layers.0" in adapted and f"layers.{num_layers - 1}" not in adapted

    @property
    def vocab_size(self) -> int | None:
        """The rows of the adapter's own embedding or head, which it has if tokens were added."""
        for name, tensor in self.tensors.items():
            if path_in_text_model(name) in ("embed_tokens.weight", "lm_head.weight"):
                return tensor.shape[0]
        return None

    def merge_into(self, base: dict[str, Weight], untie: bool) -> dict[str, Weight]:
        """Return the base's weights with the adapter applied.

        With ``untie``, a base whose head is tied to its embedding gets a head of its own, since
        an adapter may change only one of the two.
        """
        weights = dict(base)
        base_names = {path_in_text_model(name): name for name in base}
        embedding = base_names.get("embed_tokens.weight")
        head = base_names.setdefault("lm_head.weight", "lm_head.weight")
        if untie and embedding:
            weights[head] = weights[embedding]

        updates: dict[str, _Update] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            match = _UPDATE_NAME.fullmatch(name)
            if match:
                updates[match["module"]][match["key"]] = tensor
            else:
                weights[base_names.get(path_in_text_model(name), name)] = tensor

        if untie and embedding:
            # peft saves only once what it changes in both the embedding and the head.
            if self._head_follows_embedding():
                weights[head] = weights[embedding]
            for module, update in list(updates.items()):
                if module.endswith("embed_tokens") and _TRAINED_TOKENS in update:
                    updates["lm_head"].setdefault(_TRAINED_TOKENS, update[_TRAINED_TOKENS])

        for module, update in updates.items():
            adapted = base_names.get(f"{path_in_text_model(module)}.weight")
            if adapted:
                weights[adapted] = self._apply(weights[adapted], module, update)
            # What was not used stays among the weights, so that loading reports it as unread.
            weights |= {f"{module}.{key}": tensor for key, tensor in update.items()}
        return weights

    def _head_follows_embedding(self) -> bool:
        """For a base with tied weights: whether the adapter's embedding is to be the head too."""
        if any(path_in_text_model(name) == "lm_head.weight" for name in self.tensors):
            return False
        trained_whole = self.settings.get("modules_to_save") or ()
        is_copy = any(name.endswith("embed_tokens") for name in trained_whole)
        return not is_copy or bool(self.settings.get("ensure_weight_tying"))

    def _apply(self, base: Weight, module: str, update: _Update) -> Weight:
        """Merge one weight. The tensors that are used are removed from ``update``."""
        if isinstance(base, Unreadable):
            return base
        if _TRAINED_TOKENS in update:
            return self._replace_token_rows(base, module, update.pop(_TRAINED_TOKENS))
        is_embedding = "lora_embedding_A" in update
        key_a = "lora_embedding_A" if is_embedding else "lora_A.weight"
        key_b = "lora_embedding_B" if is_embedding else "lora_B.weight"
        if key_a not in update or key_b not in update:
            return Unreadable(f"the adapter has only one of {module}.{key_a} and {key_b}")
        lora_a = update.pop(key_a)  # [rank, inputs]
        lora_b = update.pop(key_b)  # [outputs, rank]
        dora_magnitude = None if is_embedding else update.pop("lora_magnitude_vector", None)
        rank = self._module_setting("r", "rank_pattern", module)
        alpha = self._module_setting("lora_alpha", "alpha_pattern", module)
        # A linear layer's weight is [outputs, inputs], and an embedding's is the other way round.
        inputs = base.shape[0 if is_embedding else -1]
        outputs = base.shape[-1 if is_embedding else 0]
        if lora_a.shape != (rank, inputs) or lora_b.shape != (outputs, rank):
            return Unreadable(
                f"the adapter's matrices for {module} are {list(lora_b.shape)} and "
                f"{list(lora_a.shape)}, but its rank is {rank} and the base's weight is "
                f"{list(base.shape)}. Check its base model"
            )
        scale = alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)

        def open_rows() -> RowReader:
            read_base = base.open()
            a = lora_a.read().float()
            b = lora_b.read().float()
            left = a.T if is_embedding else b
            right = b.T if is_embedding else a
            norms = dora_magnitude.read() if dora_magnitude else None

            def read_rows(rows: slice) -> Tensor:
                merged = torch.addmm(read_base(rows), left[rows], right, alpha=scale)
                if norms is None:
                    return merged
                return merged * (norms[rows].float() / merged.norm(dim=1))[:, None]

            return read_rows

        return Derived(base.shape, open_rows)

    def _replace_token_rows(self, base: Stored | Derived, module: str, values: Stored) -> Weight:
        """Put in the rows that were trained for peft's ``trainable_token_indices``."""
        tokens = self.settings.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            # A tied head is not listed, and takes the embedding's tokens.
            listed = [ids for key, ids in tokens.items() if module.endswith(key)]
            tokens = listed[0] if listed else next(iter(tokens.values()))
        if values.shape != (len(tokens), base.shape[1]) or max(tokens, default=0) >= base.shape[0]:
            return Unreadable(
                f"the adapter's trainable_token_indices do not suit {module}, of {list(base.shape)}"
            )

        def open_rows() -> RowReader:
            read_base = base.open()
            trained = values.read().float()
            # For each token of the vocabulary, its row in ``trained``, or -1.
            index = torch.full(base.shape[:1], -1)
            index[tokens] = torch.arange(len(tokens))

            def read_rows(rows: slice) -> Tensor:
                return torch.where(index[rows, None] < 0, read_base(rows), trained[index[rows]])

            return read_rows

        return Derived(base.shape, open_rows)

    def _module_setting(self, key: str, overrides_key: str, module: str) -> Any:
        """The value of ``key``, unless a pattern under ``overrides_key`` matches the module."""
        for pattern, value in (self.settings.get(overrides_key) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
        return self.settings[key]


def _why_unsupported(settings: dict[str, Any]) -> str | None:
    """Why an adapter with this config cannot be merged, as the end of a sentence."""
    if settings.get("peft_type") != "LORA":
        return f"has peft_type {settings.get('peft_type')}, and only LORA loads. {MERGE_WITH_PEFT}"
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        return f"has task_type {settings['task_type']}, so it is no causal language model."
    unsupported = list(_UNMERGEABLE_SETTINGS)
    for key in settings:
        # peft switches each kind of LoRA on with such a key, so new ones are refused too.
        if re.match(r"use_|.*_config$", key) and key not in _SUPPORTED_LORA_OPTIONS:
            unsupported.append(key)
    if settings.get("init_lora_weights", True) not in _SUPPORTED_INITS:
        unsupported.append("init_lora_weights")
    for key in unsupported:
        if settings.get(key):
            return f"has {key}={settings[key]!r:.60}, which is not supported. {MERGE_WITH_PEFT}"
    for key in ("r", "lora_alpha"):
        if not isinstance(settings.get(key), int | float):
            return f"has no number for {key} in its {ADAPTER_CONFIG}."
    return None
