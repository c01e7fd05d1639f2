"""Loading only the parts of a target that one rank needs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.facts import read_config, skeleton
from ds_dflash.target.weights import local_folder, read_weights


class Absent(nn.Module):
    """Stands in for a part that this rank does not hold."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


class Parts:
    """Reads pieces of a target from its shards. What is not asked for is never read."""

    def __init__(self, target: TargetConfig, dtype: torch.dtype, device: torch.device) -> None:
        self._target, self._dtype, self._device = target, dtype, device
        stored = read_config(target)
        outline = skeleton(target, copy.deepcopy(stored))
        self._class, self._config = type(outline), stored
        if type(outline.config) is not type(stored):
            # The causal LM is the text part of a larger model, whose config says how the weights are stored.
            self._config = stored.get_text_config()
            if quantization := getattr(stored, "quantization_config", None):
                self._config.quantization_config = quantization
        self._folder = local_folder(target)

    def shell(self, embedding: bool, head: bool) -> Any:
        """The causal LM without its layers, for the caller to move to a device."""
        return self._load(lambda model: _prune(model, None, embedding, head))

    def layer(self, index: int) -> nn.Module:
        """One layer, on the device. The host never holds more than this one, expanded or merged."""
        model = self._load(lambda model: _prune(model, index, False, False))
        layer = model.get_decoder().layers[index].to(self._device)
        if self._device.type == "cpu":
            # One tensor left mapped would keep every page that was read from its shard in memory.
            for parameter in layer.parameters():
                parameter.data = parameter.data.clone()
        return layer

    def _load(self, prune: Callable[[Any], None]) -> Any:
        whole = self._class
        if self._target.random_weights:
            model = skeleton(self._target, copy.deepcopy(self._config))
            prune(model)
            _randomise(model, self._dtype, self._device)
            return model.eval().requires_grad_(False)

        def construct(model: Any, *args: Any, **kwargs: Any) -> None:
            whole.__init__(model, *args, **kwargs)
            prune(model)

        # Going through from_pretrained keeps its renaming, merging and expanding of stored weights, which it looks up
        # by the class's name and module.
        pruned = type(whole.__name__, (whole,), {"__init__": construct, "__module__": whole.__module__})
        return read_weights(pruned, self._folder, self._config, dtype=self._dtype).eval().requires_grad_(False)


def load_ends(target: TargetConfig, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The embedding, on the host since a row needs few of its rows, and the head, on ``device``."""
    model = Parts(target, dtype, device).shell(embedding=True, head=True)
    return model.get_input_embeddings().weight.data.cpu(), model.get_output_embeddings().weight.data.to(device)


def _prune(model: Any, layer: int | None, embedding: bool, head: bool) -> None:
    layers = model.get_decoder().layers
    for index in set(range(len(layers))) - {layer}:
        layers[index] = Absent()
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
            model._init_weights(module)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
            parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)
