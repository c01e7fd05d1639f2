"""Loading only the parts of a target that one rank needs."""

from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.outline import Absent, layer_list, skeleton
from ds_dflash.target.recorder import Recorder
from ds_dflash.target.weights import TargetWeights, local_folder


class Parts:
    """Reads pieces of a target from its shards. What is not asked for is never read."""

    def __init__(self, target: TargetConfig, dtype: torch.dtype, device: torch.device) -> None:
        self._target, self._dtype, self._device = target, dtype, device
        local_folder(target)
        self._weights = TargetWeights(target)

    def shell(self, embedding: bool, head: bool) -> Any:
        """The causal LM with a recorder in each layer's place, for the caller to move to a device."""
        return self._load(lambda model: _prune(model, None, embedding, head))

    def layer(self, index: int, config: Any = None) -> nn.Module:
        """One layer, on the device. The host never holds more than this one, expanded or merged.

        Its modules take ``config`` in place of their own copy of the text model's.
        """
        model = self._load(lambda model: _prune(model, index, False, False))
        layer, own = layer_list(model)[index], model.config.get_text_config()
        for module in layer.modules():
            if config is not None and getattr(module, "config", None) is own:
                module.config = config
        return layer.to(self._device)

    def _load(self, prune: Callable[[Any], None]) -> Any:
        if not self._target.random_weights:
            return self._weights.load(prune, self._dtype)
        model = skeleton(self._target, self._weights.config)
        prune(model)
        _randomise(model, self._dtype, self._device)
        return model.eval().requires_grad_(False)


def load_ends(
    target: TargetConfig, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The embedding, on the host since a row needs few of its rows, and the head, on ``device``."""
    model = Parts(target, dtype, device).shell(embedding=True, head=True)
    return (
        model.get_input_embeddings().weight.data.cpu(),
        model.get_output_embeddings().weight.data.to(device),
    )


def _prune(model: Any, layer: int | None, embedding: bool, head: bool) -> None:
    layers = layer_list(model)
    for index in set(range(len(layers))) - {layer}:
        layers[index] = Recorder(layers[index])
    if not (embedding or (head and getattr(model.config, "tie_word_embeddings", False))):
        model.set_input_embeddings(Absent())
    if not head:
        model.set_output_embeddings(Absent())
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _randomise(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Each weight is seeded by its name, so that all ranks agree on it."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.to_empty(device=device)
    for prefix, module in model.named_modules():
        if next(module.buffers(recurse=False), None) is not None:
            model.get_decoder()._init_weights(module)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
            parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)
