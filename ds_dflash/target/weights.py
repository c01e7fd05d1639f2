"""Reading a target's stored weights into its model, with every one of them accounted for."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError, explained
from ds_dflash.target.file_hashes import full_hash, sampled_hash
from ds_dflash.target.location import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    Origin,
    locate,
    quietly,
)
from ds_dflash.target.lora import MERGE_IT, Adapter, path_in_text_model
from ds_dflash.target.outline import Absent, keep_text_path, read_config, skeleton
from ds_dflash.target.quantised import expand, require_expandable, take_quantisation
from ds_dflash.target.shards import (
    Stored,
    Unreadable,
    Weight,
    list_tensors,
    require_files,
    shard_names,
)

_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_META = torch.device("meta")
_OLD_BUFFERS = re.compile(r"(rotary_emb\.\w+|attn\.(masked_)?bias|attention\.(masked_)?bias)$")
"""Tables and masks that old versions of transformers saved, and that follow from the config."""


def local_folder(target: TargetConfig) -> Path:
    """The folder with the config and, unless they are to be random, the weights. Downloads them if need be."""
    origin = locate(target)
    if origin.adapter and not target.random_weights:
        origin.adapter.fetch([ADAPTER_WEIGHTS])
    return origin.base.fetch([] if target.random_weights else shard_names(origin.base))


def fingerprint(target: TargetConfig, cache: Path | None = None) -> str:
    """Differs for any change of the target. It starts with an earlier release's, which ``is_same_target`` relies on."""
    origin = locate(target)
    local_folder(target)
    if not target.random_weights:
        require_files(origin.base, shard_names(origin.base))
    return f"{sampled_hash(origin, target.random_weights)}-{full_hash(target, cache)}"


def inspect_weights(target: TargetConfig) -> tuple[str, ...]:
    """Refuse weights that would not load, without fetching or reading them. Returns what the user should know."""
    origin = locate(target)
    if target.random_weights:
        return ()
    if origin.base.is_local and not any(
        path.suffix in _WEIGHT_FILES for path in origin.base.folder.iterdir()
    ):
        return (f"'{origin.base.name}' has no weights here. A launch needs them.",)
    (weights := TargetWeights(target)).check()
    return weights.notes()


def read_weights(model_class: Any, source: Path | str, config: Any, **options: Any) -> Any:
    """``from_pretrained``, but with quantised weights expanded, no pickles, and no weight made up or left unread."""
    target = TargetConfig(
        model=str(source), trust_remote_code=options.pop("trust_remote_code", False)
    )
    local_folder(target)
    weights = TargetWeights(target, config)
    if hasattr(model_class, "config_class"):
        weights.model_class = model_class
    return weights.load(
        lambda _: None,
        options.pop("dtype", torch.float32),
        options.pop("device_map", None),
        **options,
    )


@dataclass(frozen=True)
class _Unread:
    """What ``from_pretrained`` takes in place of a tensor: it asks for ``[...]`` when it has a use for it."""

    weight: Weight
    dtype: torch.dtype
    dry: bool
    source: str

    def __getitem__(self, _: Any) -> Tensor:
        if isinstance(self.weight, Unreadable):
            raise UserError(f"target.model: '{self.source}' cannot be loaded: {self.weight.cause}.")
        if self.dry:
            return torch.empty(self.weight.shape, dtype=self.dtype, device=_META)
        return (
            self.weight.read()
            if isinstance(self.weight, Stored)
            else self.weight.compute(self.dtype)
        )


class TargetWeights:
    """A target's weights as the plain model has them: expanded, and with its adapter merged. None is read yet."""

    def __init__(self, target: TargetConfig, config: Any = None) -> None:
        self._target, self._origin = target, locate(target)
        self.whole_config = self.config = (
            copy.deepcopy(config) if config is not None else read_config(target)
        )
        self.quantisation = take_quantisation(self._origin.base, self.config)
        self.outline = skeleton(target, self.config)
        self.model_class = type(self.outline)
        if type(self.outline.config) is not type(self.config):
            # The causal LM is the text part of a larger model.
            self.config = self.config.get_text_config()
        self._strays: list[str] = []
        self.by_name, absent = ({}, []) if target.random_weights else self._list(self._origin)
        self._absence = (
            f"{INDEX} lists {absent[0]}, which is not there; download it." if absent else ""
        )

    def check(self) -> None:
        """Raise what loading would, from names and shapes alone."""
        if not self._target.random_weights:
            self.load(lambda _: None, torch.bfloat16, _META)

    def notes(self) -> tuple[str, ...]:
        """Where the model that runs may not be the one that the user has in mind."""
        origin, text, method = self._origin, self.config.get_text_config(), self.quantisation.method
        count, beside = text.num_hidden_layers, (origin.base.folder / ADAPTER_CONFIG).is_file()
        # Layers for multi-token prediction follow the others.
        first_extra = count + (getattr(text, "num_nextn_predict_layers", 0) or 0)
        extra = any(
            path_in_text_model(name).startswith(f"layers.{first_extra}.") for name in self.by_name
        )
        notes = {
            f"The target is a LoRA adapter, and is merged into {origin.base.name} as it loads.": origin.adapter,
            "The adapter has nothing for its base's last layer. Check that it names the right base.": (
                origin.adapter and Adapter.read(origin.adapter).stops_short(count)
            ),
            "The target's whole weights are used, and not the adapter beside them. To apply that to its base, put its "
            "files in a folder of their own.": beside,
            f"The target's quantised weights ({method}) are expanded to target.precision as they load. Activations "
            "are not rounded as an engine may round them.": method,
            f"The target's checkpoint has more layers than the {count} of its config, and they are not run.": extra,
        }
        return tuple(note for note, applies in notes.items() if applies)

    def load(
        self,
        prune: Callable[[Any], None],
        dtype: torch.dtype,
        device: torch.device | None = None,
        **options: Any,
    ) -> Any:
        """The frozen model. Only the parts that ``prune`` leaves in it are read."""
        whole = self.model_class

        def construct(model: Any, *args: Any, **kwargs: Any) -> None:
            whole.__init__(model, *args, **kwargs)
            keep_text_path(model)
            prune(model)

        # Going through from_pretrained keeps its renaming and merging of stored weights, which it looks up by the
        # class's name and module.
        pruned: Any = type(
            whole.__name__, (whole,), {"__init__": construct, "__module__": whole.__module__}
        )
        source = self._target.model
        unread = {
            name: _Unread(weight, dtype, device == _META, source)
            for name, weight in self.by_name.items()
        }
        options |= {
            "dtype": dtype,
            "device_map": device,
            "ignore_mismatched_sizes": True,
            "output_loading_info": True,
        }
        # transformers would otherwise fetch code for some layers from the Hub.
        options["use_kernels"] = False
        problem = f"target.model: the weights of '{source}' do not fit together as its config says"
        with (
            quietly(),
            explained(problem, *([RuntimeError] if device == _META else []), remedy=self._absence),
        ):
            model, report = pruned.from_pretrained(
                None, config=self.config, state_dict=unread, **options
            )
        model.__class__, model.name_or_path = whole, source
        self._account(model, report)
        return model.eval().requires_grad_(False)

    def _list(self, origin: Origin) -> tuple[dict[str, Weight], list[str]]:
        require_expandable(origin.base, self.quantisation)
        stored, absent = list_tensors(origin.base, shard_names(origin.base))
        weights = expand(stored, self.quantisation)
        if origin.adapter:
            adapter = Adapter.read(origin.adapter)
            tied = (
                self.outline.get_output_embeddings().weight
                is self.outline.get_input_embeddings().weight
            )
            parted = tied and (adapter.touches("embed_tokens") or adapter.touches("lm_head"))
            self._strays = adapter.strays(weights)
            weights = adapter.merged(weights, parted)
            for part in (self.whole_config, self.whole_config.get_text_config()) if parted else ():
                part.tie_word_embeddings = False
        return weights, absent

    def _account(self, model: Any, report: dict[str, Any]) -> None:
        problem = f"target.model: the checkpoint '{self._target.model}'"
        missing, unexpected = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
        if mismatched := sorted(report["mismatched_keys"]):
            (name, stored, wanted), size = mismatched[0], self.config.get_text_config().vocab_size
            sizes = f"Its vocab_size is {size}, and the weights have {stored[0]}."
            cause = sizes if stored[0] != wanted[0] == size else self._absence
            raise UserError(
                f"{problem} has {name} as {list(stored)}, but its config gives {list(wanted)}. {cause}".strip()
            )
        if missing and unexpected and len(missing) == len(model.state_dict()):
            raise UserError(
                f"{problem} has names such as {unexpected[0]}, and none that {type(model).__name__} reads."
            )
        if missing:
            remedy = self._absence or "Download or save it again."
            raise UserError(
                f"{problem} lacks {len(missing)} of the model's weights, such as {missing[0]}. {remedy}"
            )
        if self._strays:
            raise UserError(
                f"{problem} adapts {self._strays[0]}, which is no part of its base. Check its base model."
            )
        if unread := [name for name in unexpected if _is_run(name, model)]:
            remedy = (
                MERGE_IT
                if self._origin.adapter
                else "Its config or its quantisation is not one that we read."
            )
            raise UserError(
                f"{problem} has {len(unread)} tensors that belong to the model's layers but would go unread, such as "
                f"{unread[0]}. {remedy}"
            )


def _is_run(name: str, model: Any) -> bool:
    """Whether a tensor of this name lies within a part that ``model`` holds, unlike a tower or an MTP layer."""
    first, _, rest = path_in_text_model(name.removeprefix(f"{model.base_model_prefix}.")).partition(
        "."
    )
    part = dict(model.get_decoder().named_children(), lm_head=model.get_output_embeddings()).get(
        first
    )
    if isinstance(part, torch.nn.ModuleList):
        part = dict(part.named_children()).get(rest.partition(".")[0])
    return part is not None and not isinstance(part, Absent) and not _OLD_BUFFERS.search(name)
