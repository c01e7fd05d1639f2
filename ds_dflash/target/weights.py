"""Reading a target's checkpoint into its model, with no weight missing and none left unread."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.architecture import Placeholder, build_meta_model, drop_towers
from ds_dflash.target.location import (
    ADAPTER_CONFIG,
    INDEX,
    TargetFiles,
    as_target_error,
    quiet_transformers,
    target_error,
)
from ds_dflash.target.lora import MERGE_WITH_PEFT, Adapter, path_in_text_model
from ds_dflash.target.quantised import dequantise, pop_quantisation, require_supported
from ds_dflash.target.shards import Unreadable, Weight, list_tensors, read_weight, shard_names

_META = torch.device("meta")
_OLD_BUFFERS = re.compile(r"(rotary_emb\.\w+|attn\.(masked_)?bias|attention\.(masked_)?bias)$")
"""Tables and masks that old versions of transformers saved, and that follow from the config."""


@dataclass(frozen=True)
class _LazyTensor:
    """A value in the state dict for ``from_pretrained``, which is read only when it is indexed.

    transformers evaluates ``value[...]`` for just those weights that the model has.
    """

    weight: Weight
    dtype: torch.dtype
    shape_only: bool
    model_name: str

    def __getitem__(self, _: Any) -> Tensor:
        if isinstance(self.weight, Unreadable):
            raise target_error(f"'{self.model_name}' cannot be loaded: {self.weight.cause}.")
        if self.shape_only:
            return torch.empty(self.weight.shape, dtype=self.dtype, device=_META)
        return read_weight(self.weight, self.dtype)


class TargetWeights:
    """A target's weights, dequantised and with its adapter merged. Making one reads only headers.

    Each file that is read stays open for as long as this object lives.
    """

    def __init__(self, config: TargetConfig, files: TargetFiles, hf_config: Any) -> None:
        self.config = config
        self._files = files
        self.plain_config = copy.deepcopy(hf_config)
        """The transformers config of the model that these weights make."""
        self._quantisation = pop_quantisation(files.base, self.plain_config)
        self.meta_model = build_meta_model(config, self.plain_config)
        self.lm_config = self.plain_config
        """The config that the causal LM takes, which may be the text part of ``plain_config``."""
        if type(self.meta_model.config) is not type(self.plain_config):
            self.lm_config = self.plain_config.get_text_config()
        self.by_name: dict[str, Weight] = {}
        self._adapter: Adapter | None = None
        self._unmatched_adapter_tensors: list[str] = []
        self._missing_file_remedy = ""
        if not config.random_weights:
            self._list_base()
            if files.adapter:
                self._merge(Adapter.read(files.adapter))

    def check(self) -> None:
        """Raise what loading would, from names and shapes alone."""
        if not self.config.random_weights:
            self.load(torch.bfloat16, _META)

    def notes(self) -> tuple[str, ...]:
        """Return notes for the user, where the model that runs may not be the one they expect."""
        base = self._files.base
        text_config = self.lm_config.get_text_config()
        num_layers = text_config.num_hidden_layers
        notes = []
        if self._adapter:
            notes.append(
                f"The target is a LoRA adapter, and is merged into {base.name} as it loads."
            )
            if self._adapter.omits_last_layer(num_layers):
                notes.append(
                    "The adapter has nothing for its base's last layer. Check that it names the "
                    "right base."
                )
        if base.has(ADAPTER_CONFIG):
            notes.append(
                "The target's whole weights are used, and not the adapter beside them. To apply "
                "that to its base, put its files in a folder of their own."
            )
        if self._quantisation.method:
            notes.append(
                f"The target's quantised weights ({self._quantisation.method}) are expanded to "
                "target.precision as they load. Activations are not rounded as an engine may "
                "round them."
            )
        # Layers for multi-token prediction follow the others, and are not run on purpose.
        first_extra = num_layers + (getattr(text_config, "num_nextn_predict_layers", 0) or 0)
        paths = map(path_in_text_model, self.by_name)
        if any(path.startswith(f"layers.{first_extra}.") for path in paths):
            notes.append(
                f"The target's checkpoint has more layers than the {num_layers} of its config, "
                "and they are not run."
            )
        return tuple(notes)

    def load(
        self,
        dtype: torch.dtype,
        device: torch.device | None = None,
        prune: Callable[[Any], None] = lambda _: None,
        **options: Any,
    ) -> Any:
        """Load the frozen model. Only the modules that ``prune`` leaves in it are read.

        ``options`` go to ``from_pretrained``.
        """
        pruning = (drop_towers, prune)
        return self._load(type(self.meta_model), self.lm_config, pruning, dtype, device, options)

    def load_multimodal(
        self, dtype: torch.dtype, device: torch.device | None, prune: Callable[[Any], None]
    ) -> Any:
        """Like ``load``, but the model has its towers until ``prune`` takes them."""
        model_class = AutoModelForImageTextToText._model_mapping[type(self.plain_config)]
        return self._load(model_class, self.plain_config, (prune,), dtype, device, {})

    def _load(
        self,
        model_class: Any,
        hf_config: Any,
        pruning: Sequence[Callable[[Any], None]],
        dtype: torch.dtype,
        device: torch.device | None,
        options: dict[str, Any],
    ) -> Any:
        name = self.config.model
        shape_only = device == _META
        state_dict = {
            key: _LazyTensor(weight, dtype, shape_only, name)
            for key, weight in self.by_name.items()
        }
        # On a real device, a RuntimeError may have other causes, such as a lack of memory.
        shape_errors = [RuntimeError] if shape_only else []
        problem = f"the weights of '{name}' do not fit together as its config says"
        with (
            quiet_transformers(),
            as_target_error(problem, *shape_errors, remedy=self._missing_file_remedy),
        ):
            model, loading_info = _pruned_class(model_class, pruning).from_pretrained(
                None,
                config=hf_config,
                state_dict=state_dict,
                dtype=dtype,
                device_map=device,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                # transformers would otherwise fetch code for some layers from the Hub.
                use_kernels=False,
                **options,
            )
        model.__class__ = model_class
        model.name_or_path = name
        mistake = self._find_mistake(model, loading_info)
        if mistake:
            raise target_error(f"the checkpoint '{name}' {mistake}")
        return model.eval().requires_grad_(False)

    def _list_base(self) -> None:
        base = self._files.base
        require_supported(base, self._quantisation)
        stored, missing = list_tensors(base, shard_names(base))
        self.by_name = dequantise(stored, self._quantisation)
        if missing:
            self._missing_file_remedy = (
                f"{INDEX} lists {missing[0]}, which is not there; download it."
            )

    def _merge(self, adapter: Adapter) -> None:
        model = self.meta_model
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        untie = is_tied and (adapter.changes("embed_tokens") or adapter.changes("lm_head"))
        self._adapter = adapter
        self._unmatched_adapter_tensors = adapter.unmatched_tensors(self.by_name)
        self.by_name = adapter.merge_into(self.by_name, untie)
        if untie:
            self.plain_config.tie_word_embeddings = False
            self.plain_config.get_text_config().tie_word_embeddings = False

    def _find_mistake(self, model: Any, loading_info: dict[str, Any]) -> str | None:
        """What is wrong with the checkpoint, as the end of a sentence, if anything is."""
        mismatched = sorted(loading_info["mismatched_keys"])
        missing = sorted(loading_info["missing_keys"])
        unexpected = sorted(loading_info["unexpected_keys"])
        if mismatched:
            name, stored, wanted = mismatched[0]
            vocab_size = self.lm_config.get_text_config().vocab_size
            cause = self._missing_file_remedy
            if wanted[0] == vocab_size and stored[0] != vocab_size:
                cause = f"Its vocab_size is {vocab_size}, and the weights have {stored[0]}."
            mistake = f"has {name} as {list(stored)}, but its config gives {list(wanted)}. {cause}"
            return mistake.strip()
        if missing and unexpected and len(missing) == len(model.state_dict()):
            return f"has names such as {unexpected[0]}, and none that {type(model).__name__} reads."
        if missing:
            remedy = self._missing_file_remedy or "Download or save it again."
            return f"lacks {len(missing)} of the model's weights, such as {missing[0]}. {remedy}"
        if self._unmatched_adapter_tensors:
            name = self._unmatched_adapter_tensors[0]
            return f"adapts {name}, which is no part of its base. Check its base model."
        unread = [name for name in unexpected if _is_in_loaded_module(name, model)]
        if unread:
            remedy = "Its config or its quantisation is not one that we read."
            if self._adapter:
                remedy = MERGE_WITH_PEFT
            return (
                f"has {len(unread)} tensors that belong to the model's layers but would go "
                f"unread, such as {unread[0]}. {remedy}"
            )
        return None


def _pruned_class(model_class: Any, pruning: Sequence[Callable[[Any], None]]) -> Any:
    """Make a subclass whose instances are pruned before ``from_pretrained`` loads into them.

    Going through ``from_pretrained`` keeps its renaming and merging of stored weights. It looks
    those up by the class's name and module, so the subclass has the same.
    """

    def construct(model: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(model, *args, **kwargs)
        for prune in pruning:
            prune(model)

    members = {"__init__": construct, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def _is_in_loaded_module(name: str, model: Any) -> bool:
    """Whether this tensor belongs to a module that is loaded in ``model``.

    The tensors of a vision or audio encoder do not, nor those of a multi-token prediction layer.
    """
    path = path_in_text_model(name.removeprefix(f"{model.base_model_prefix}."))
    first, _, rest = path.partition(".")
    modules = dict(model.get_decoder().named_children(), lm_head=model.get_output_embeddings())
    module = modules.get(first)
    if isinstance(module, torch.nn.ModuleList):
        index = rest.partition(".")[0]
        module = dict(module.named_children()).get(index)
    if module is None or isinstance(module, Placeholder):
        return False
    return not _OLD_BUFFERS.search(name)
