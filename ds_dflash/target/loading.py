"""Putting a target on a device: whole, to decode with, or only the parts that one rank needs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedModel

from ds_dflash.config.models import Precision
from ds_dflash.device import DTYPES
from ds_dflash.errors import UserError
from ds_dflash.target.architecture import (
    LayerPlaceholder,
    Placeholder,
    build_meta_model,
    drop_towers,
    layer_list,
)
from ds_dflash.target.fp8_layers import cast_to_fp8
from ds_dflash.target.tower import Tower, keep_only_tower
from ds_dflash.target.weights import TargetWeights


def load_whole(weights: TargetWeights, device: torch.device, precision: Precision) -> Any:
    """Load the whole target on ``device``, as a frozen transformers causal LM in eval mode.

    In ``fp8`` it is loaded in bf16, and the modules that training runs in FP8 are then converted.
    """
    options: dict[str, Any] = {}
    if getattr(weights.lm_config.get_text_config(), "attn_logit_softcapping", None):
        # transformers' SDPA path drops the soft cap without a word.
        options["attn_implementation"] = "eager"
    dtype = DTYPES[precision]
    if weights.config.random_weights:
        model_class = type(weights.meta_model)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            hf_config = copy.deepcopy(weights.lm_config)
            model = model_class._from_config(hf_config, dtype=dtype, **options)
        drop_towers(model)
    else:
        model = weights.load(dtype, device, **options)
    if precision == "fp8":
        for layer in layer_list(model) or ():
            cast_to_fp8(layer)
    return model.eval().requires_grad_(False)


def load_tower(weights: TargetWeights, dtype: torch.dtype, device: torch.device) -> Tower:
    """Load the target's vision encoder, and none of its language model."""
    if not weights.config.random_weights:
        return Tower(weights.load_multimodal(dtype, None, keep_only_tower), dtype, device)
    model = _meta_tower(weights.plain_config)
    _randomise(model, dtype, device)
    return Tower(model.eval().requires_grad_(False), dtype, device)


def count_tower_parameters(hf_config: Any) -> int:
    return sum(parameter.numel() for parameter in _meta_tower(hf_config).parameters())


def _meta_tower(hf_config: Any) -> Any:
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(copy.deepcopy(hf_config))
    keep_only_tower(model)
    return model


def require_gpu_memory(name: str, weight_bytes: int, free_bytes: int) -> None:
    """Refuse a target whose weights alone overflow the GPU, before minutes go into reading them."""
    if weight_bytes > free_bytes:
        raise UserError(
            f"The weights of '{name}' take {weight_bytes / 2**30:.1f} GiB and the GPU has "
            f"{free_bytes / 2**30:.1f} GiB free, but `generate` and `eval` hold the whole target "
            "on one GPU.\n"
            "To generate, serve the target on several GPUs and put its OpenAI-compatible URL in "
            "generate.endpoint.\n"
            "To evaluate, serve it with the drafter and give that URL to `eval --endpoint`."
        )


class PartLoader:
    """Loads one layer, the embedding or the head of a target, and reads no other weights."""

    def __init__(self, weights: TargetWeights, dtype: torch.dtype, device: torch.device) -> None:
        self._weights = weights
        self.dtype = dtype
        self.device = device

    def load_without_layers(self, embedding: bool, head: bool) -> Any:
        """Load the causal LM with a ``LayerPlaceholder`` for each layer.

        The caller moves it to a device.

        ``embedding`` and ``head`` say whether to load the input embedding and the LM head.
        """
        return self._load(lambda model: _keep_only(model, None, embedding, head))

    def load_layer(self, index: int, text_config: Any) -> nn.Module:
        """Load one layer on the device. The host never holds more than this one.

        Its modules get ``text_config`` in place of their own copy, so that all layers share one.
        """
        model = self._load(lambda model: _keep_only(model, index, embedding=False, head=False))
        layer = layer_list(model)[index]
        own_copy = model.config.get_text_config()
        for module in layer.modules():
            if getattr(module, "config", None) is own_copy:
                module.config = text_config
        return layer.to(self.device)

    def _load(self, prune: Callable[[Any], None]) -> Any:
        weights = self._weights
        if not weights.config.random_weights:
            return weights.load(self.dtype, prune=prune)
        model = build_meta_model(weights.config, weights.lm_config)
        prune(model)
        _randomise(model, self.dtype, self.device)
        return model.eval().requires_grad_(False)


def _keep_only(model: Any, layer: int | None, embedding: bool, head: bool) -> None:
    """Replace the other layers, and an embedding or head that is not wanted, with placeholders."""
    layers = layer_list(model)
    for index in range(len(layers)):
        if index != layer:
            layers[index] = LayerPlaceholder(layers[index])
    head_needs_embedding = head and getattr(model.config, "tie_word_embeddings", False)
    if not embedding and not head_needs_embedding:
        model.set_input_embeddings(Placeholder())
    if not head:
        model.set_output_embeddings(Placeholder())
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _randomise(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Give a meta model random weights. Each is seeded by its name, so that all ranks agree."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.to_empty(device=device)
    # A module's owner is the innermost model around it, which is the last to be listed.
    models = (each for each in model.modules() if isinstance(each, PreTrainedModel))
    owners = {module: each for each in models for module in each.modules()}
    for prefix, module in model.named_modules():
        has_buffers = next(module.buffers(recurse=False), None) is not None
        if has_buffers:
            # Buffers, such as rotary frequencies, must have their real values.
            owners[module]._init_weights(module)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
            mean = 1.0 if "norm" in name else 0.0
            parameter.data.normal_(mean, 0.02, generator=generator)
