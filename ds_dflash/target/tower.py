"""A target's vision encoder, run by the model's own code up to where its language model begins."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_dflash.target.architecture import LayerPlaceholder, Placeholder, layer_list


class Features(NamedTuple):
    """What the language model gets for an image's tokens. Each tensor is [tokens, hidden]."""

    embeddings: Tensor
    deeper: list[Tensor]
    """What is added to the output of each of the first layers."""


class _ReachedDecoder(Exception):
    """Ends a forward pass. It has the arguments for the language model."""


class _NoEmbedding(nn.Module):
    """Gives zeros for every token, as the tower's results replace only those of images."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self._hidden_size = hidden_size
        self.dtype = torch.float32

    def forward(self, input_ids: Tensor) -> Tensor:
        return input_ids.new_zeros(*input_ids.shape, self._hidden_size, dtype=self.dtype)


def keep_only_tower(model: Any) -> None:
    """Replace the text's embedding, layers and head, and any audio encoder, with placeholders."""
    layers = layer_list(model)
    for index, layer in enumerate(layers):
        layers[index] = LayerPlaceholder(layer)
    decoder = model.get_decoder()
    for name, child in decoder.named_children():
        if child is not layers:
            setattr(decoder, name, Placeholder())
    for name, _ in model.base_model.named_children():
        if "audio" in name:
            setattr(model.base_model, name, Placeholder())
    model.set_output_embeddings(Placeholder())
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


class Tower:
    """Turns the processor's inputs into features. ``keep_only_tower`` has pruned the ``model``."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.config = model.config
        self._model = model.to(device)
        self._dtype = dtype
        self._device = device
        text_config = model.config.get_text_config()
        embedding = _NoEmbedding(text_config.hidden_size)
        embedding.dtype = dtype
        model.set_input_embeddings(embedding)
        # Only for this kind of attention does the model write out its masks.
        text_config._attn_implementation = "eager"
        model.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)

    def encode(self, inputs: Mapping[str, Tensor]) -> Features:
        """The features of the images in one prompt."""
        arguments = self.decoder_arguments(inputs)
        is_image = inputs["input_ids"][0] == self.config.image_token_id
        indices = is_image.nonzero()[:, 0].to(self._device)
        deeper = arguments.get("deepstack_visual_embeds") or ()
        return Features(arguments["inputs_embeds"][0, indices], list(deeper))

    @torch.no_grad()
    def decoder_arguments(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the model's own code passes to its language model for one prompt."""
        on_device = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }
        try:
            self._model.base_model(**on_device, use_cache=False)
        except _ReachedDecoder as reached:
            return reached.args[0]
        raise AssertionError("the model never called its language model")


def _stop(_: nn.Module, __: tuple[Any, ...], arguments: dict[str, Any]) -> None:
    raise _ReachedDecoder(arguments)
