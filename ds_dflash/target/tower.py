"""A target's vision encoder, run by the model's own code up to where its language model begins."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds_dflash.target.architecture import LayerPlaceholder, Placeholder, layer_list

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a kernel for each shape, and so for each size of image."""
BATCH_TOKENS = 512
"""Images of one shape are encoded together up to so many tokens.

Launching the kernels for a small image takes several times as long as running them."""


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
        if model.config.model_type in ("idefics3", "smolvlm"):
            _place_patches_in_fp32(model.base_model.vision_model.embeddings, dtype)

    def encode(self, prompts: Sequence[Mapping[str, Tensor]]) -> list[Features]:
        """The features of the images in each of these prompts, whose inputs have equal shapes."""
        # The pixels are joined and cast on the device. On the host, that would compete for the
        # cores with the threads that resize the next images.
        inputs = {
            name: torch.cat([each[name].to(self._device) for each in prompts])
            for name in prompts[0]
        }
        arguments = self.decoder_arguments(inputs)
        is_image = torch.cat([each["input_ids"] for each in prompts]) == self.config.image_token_id
        indices = is_image.flatten().nonzero()[:, 0].to(self._device)
        embeddings = arguments["inputs_embeds"].flatten(0, 1)[indices]
        deeper = arguments.get("deepstack_visual_embeds") or ()
        parts = (each.split(is_image.sum(1).tolist()) for each in (embeddings, *deeper))
        return [Features(first, rest) for first, *rest in zip(*parts, strict=True)]

    @torch.no_grad()
    def decoder_arguments(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the model's own code passes to its language model."""
        on_device = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }
        try:
            with sdpa_kernel(_ATTENTION):
                self._model.base_model(**on_device, use_cache=False)
        except _ReachedDecoder as reached:
            return reached.args[0]
        raise AssertionError("the model never called its language model")


def _place_patches_in_fp32(embeddings: Any, dtype: torch.dtype) -> None:
    """Give SmolVLM's ``embeddings`` fp32 pixels, and only their convolution ``dtype``.

    transformers 5.17 rounds a patch's coordinates to the pixels' type, which vLLM does not. In
    bf16, many patches then get their neighbour's position.
    """

    def widen(_: nn.Module, given: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return given, named | {"pixel_values": named["pixel_values"].float()}

    embeddings.register_forward_pre_hook(widen, with_kwargs=True)
    embeddings.patch_embedding.register_forward_pre_hook(lambda _, given: given[0].to(dtype))


def _stop(_: nn.Module, __: tuple[Any, ...], arguments: dict[str, Any]) -> None:
    raise _ReachedDecoder(arguments)
