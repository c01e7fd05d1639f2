"""Merging a LoRA adapter, as peft saves it, into the weights of its base. Each is merged only when it is read."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_dflash.errors import UserError
from ds_dflash.target.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Location
from ds_dflash.target.shards import Derived, Rows, Stored, Unreadable, Weight, list_tensors

_PART = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|token_adapter\.\w+_delta)"
)
_TOKENS = "token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"^base_model\.model\.|\b(token_adapter\.)?base_layer\.|\bmodules_to_save\.")
_TOWER = re.compile("vision|visual|audio|projector")
_HARMLESS = ("use_rslora", "use_dora", "eva_config", "megatron_config", "runtime_config")
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "fan_in_fan_out",
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other ways to start an adapter, such as PiSSA, also change the base's weights, and save nothing of that."""
MERGE_IT = "Merge it with peft's merge_and_unload, and name the saved model."


def path_in_text_model(name: str) -> str:
    """A tensor's name without the wrappers that differ between classes and between versions of transformers."""
    return re.sub(r"^((model|language_model)\.)+", "", name)


def _layer_of(name: str) -> str:
    return re.split(r"\.(?=\D)", path_in_text_model(name))[0]


@dataclass(frozen=True)
class Adapter:
    settings: dict[str, Any]
    tensors: dict[str, Stored]
    """By the names of the base's modules."""

    @classmethod
    def read(cls, location: Location) -> "Adapter":
        settings, problem = (
            location.read_json(ADAPTER_CONFIG),
            f"target.model: the adapter '{location.name}'",
        )
        if settings.get("peft_type") != "LORA":
            raise UserError(
                f"{problem} has peft_type {settings.get('peft_type')}, and only LORA loads. {MERGE_IT}"
            )
        if settings.get("task_type") not in (None, "CAUSAL_LM"):
            raise UserError(
                f"{problem} has task_type {settings['task_type']}, so it is no causal language model."
            )
        variants = [
            key for key in settings if re.match(r"use_|.*_config$", key) and key not in _HARMLESS
        ]
        if settings.get("init_lora_weights", True) not in _KEEPS_THE_BASE:
            variants.append("init_lora_weights")
        if key := next((key for key in (*_UNMERGEABLE, *variants) if settings.get(key)), None):
            raise UserError(
                f"{problem} has {key}={settings[key]!r:.60}, which is not supported. {MERGE_IT}"
            )
        if wrong := [
            key for key in ("r", "lora_alpha") if not isinstance(settings.get(key), int | float)
        ]:
            raise UserError(f"{problem} has no number for {wrong[0]} in its {ADAPTER_CONFIG}.")
        tensors, _ = list_tensors(location, [ADAPTER_WEIGHTS])
        # Beside a module that it trained whole, peft may save the one that it no longer runs.
        used = {name: tensor for name, tensor in tensors.items() if ".original_module." not in name}
        return cls(settings, {_WRAPPERS.sub("", name): tensor for name, tensor in used.items()})

    def touches(self, module: str) -> bool:
        return any(path_in_text_model(name).startswith(f"{module}.") for name in self.tensors)

    def strays(self, base: dict[str, Weight]) -> list[str]:
        """Its tensors for layers that the base lacks. Those of a tower are let be, as their names vary."""
        layers = {_layer_of(name) for name in base} | {"lm_head"}
        return [
            name
            for name in self.tensors
            if _layer_of(name) not in layers and not _TOWER.search(name)
        ]

    def stops_short(self, layers: int) -> bool:
        """Whether it leaves out the base's last layer without saying so, as one for a smaller base would."""
        chosen = self.settings.get("layers_to_transform") or re.search(
            r"\d", str(self.settings.get("target_modules"))
        )
        adapted = {_layer_of(name) for name in self.tensors}
        return not chosen and "layers.0" in adapted and f"layers.{layers - 1}" not in adapted

    @property
    def vocab_size(self) -> int | None:
        """That of the embedding or head that it brings, as it does when tokens were added."""
        ends = ("embed_tokens.weight", "lm_head.weight")
        return next(
            (
                part.shape[0]
                for name, part in self.tensors.items()
                if path_in_text_model(name) in ends
            ),
            None,
        )

    def merged(self, base: dict[str, Weight], tied: bool) -> dict[str, Weight]:
        """If the base is ``tied``, the result still has a head of its own, since an adapter may change just one end."""
        weights, names = dict(base), {path_in_text_model(name): name for name in base}
        parts: dict[str, dict[str, Stored]] = defaultdict(dict)
        embedding, head = (
            names.get("embed_tokens.weight"),
            names.setdefault("lm_head.weight", "lm_head.weight"),
        )
        if tied and embedding:
            weights[head] = weights[embedding]
        for name, tensor in self.tensors.items():
            if match := _PART.fullmatch(name):
                parts[match[1]][match[2]] = tensor
            else:
                weights[names.get(path_in_text_model(name), name)] = tensor
        if tied and embedding:
            self._tie(weights, embedding, head, parts)
        for module, own in parts.items():
            if adapted := names.get(f"{path_in_text_model(module)}.weight"):
                weights[adapted] = self._merge(weights[adapted], module, own)
            weights |= {f"{module}.{part}": tensor for part, tensor in own.items()}
        return weights

    def _tie(
        self,
        weights: dict[str, Weight],
        embedding: str,
        head: str,
        parts: dict[str, dict[str, Stored]],
    ) -> None:
        """What peft changes in both ends, and saves once."""
        saved = {path_in_text_model(name) for name in self.tensors}
        copied = any(
            name.endswith("embed_tokens") for name in self.settings.get("modules_to_save") or ()
        )
        if "lm_head.weight" not in saved and (
            not copied or self.settings.get("ensure_weight_tying")
        ):
            weights[head] = weights[embedding]
        for module, own in list(parts.items()):
            if module.endswith("embed_tokens") and _TOKENS in own:
                parts["lm_head"].setdefault(_TOKENS, own[_TOKENS])

    def _merge(self, base: Weight, module: str, own: dict[str, Stored]) -> Weight:
        """Takes from ``own`` the tensors that it uses."""
        if isinstance(base, Unreadable):
            return base
        if _TOKENS in own:
            return self._replace_rows(base, module, own.pop(_TOKENS))
        lookup = "lora_embedding_A" in own
        keys = (
            ("lora_embedding_A", "lora_embedding_B")
            if lookup
            else ("lora_A.weight", "lora_B.weight")
        )
        if not all(key in own for key in keys):
            return Unreadable(f"the adapter has only one of {module}.{keys[0]} and {keys[1]}")
        down, up = (own.pop(key) for key in keys)
        magnitude = None if lookup else own.pop("lora_magnitude_vector", None)
        rank, alpha = (
            self._setting("r", "rank_pattern", module),
            self._setting("lora_alpha", "alpha_pattern", module),
        )
        outputs, inputs = (
            (base.shape[-1], base.shape[0]) if lookup else (base.shape[0], base.shape[-1])
        )
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            shapes = f"{list(up.shape)} and {list(down.shape)}, but its rank is {rank} and the base's weight"
            return Unreadable(
                f"the adapter's matrices for {module} are {shapes} is {list(base.shape)}. Check its base model"
            )
        scale = alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)

        def open_rows() -> Rows:
            read, a, b = base.open(), down.read().float(), up.read().float()
            norms = magnitude.read() if magnitude else None
            left, right = (a.T, b.T) if lookup else (b, a)

            def merged(rows: slice) -> Tensor:
                result = torch.addmm(read(rows), left[rows], right, alpha=scale)
                return (
                    result
                    if norms is None
                    else result * (norms[rows].float() / result.norm(dim=1))[:, None]
                )

            return merged

        return Derived(base.shape, open_rows)

    def _replace_rows(self, base: Stored | Derived, module: str, values: Stored) -> Weight:
        tokens = self.settings.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            tokens = next(
                (ids for key, ids in tokens.items() if module.endswith(key)),
                next(iter(tokens.values())),
            )
        if values.shape != (len(tokens), base.shape[1]) or max(tokens, default=0) >= base.shape[0]:
            return Unreadable(
                f"the adapter's trainable_token_indices do not suit {module}, of {list(base.shape)}"
            )

        def open_rows() -> Rows:
            read, new, places = base.open(), values.read().float(), torch.full(base.shape[:1], -1)
            places[tokens] = torch.arange(len(tokens))
            return lambda rows: torch.where(places[rows, None] < 0, read(rows), new[places[rows]])

        return Derived(base.shape, open_rows)

    def _setting(self, key: str, patterns: str, module: str) -> Any:
        special = (self.settings.get(patterns) or {}).items()
        return next(
            (value for pattern, value in special if re.match(rf"(.*\.)?({pattern})$", module)),
            self.settings[key],
        )
