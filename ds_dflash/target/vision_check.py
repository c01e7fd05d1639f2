"""Checking our way of showing images to a model against what its own code gives its layers.

self_check.py covers the layers. This covers their inputs, for a prompt with text and two images.
"""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ds_dflash.images.processor import ImageProcessor
from ds_dflash.images.table import PromptImages, with_image_ids
from ds_dflash.images.urls import decode, to_url
from ds_dflash.target.architecture import layer_types
from ds_dflash.target.image_rules import ImageRules
from ds_dflash.target.self_check import MismatchError, refuse_on_failure
from ds_dflash.target.tower import Tower
from ds_dflash.target.vision import PassImages, Span, Vision

_SIZES = ((56, 280), (336, 56))
"""Narrow pictures have few tiles, and tell rows from columns."""
_TOLERANCE = 0.1
"""A relative error. In bf16, an encoder rounds two images together unlike each alone."""
_COMPARED = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks"}


def check_vision(rules: ImageRules, processor: ImageProcessor, tower: Tower) -> None:
    """Refuse a model whose language model gets other inputs for images than ``Vision`` gives."""
    with refuse_on_failure(tower.config.model_type, "shown images", "See docs/images.md."):
        urls = [_noise(size) for size in _SIZES]
        inputs, _ = processor.process(list(map(decode, urls)), around="A picture: ")
        own = tower.decoder_arguments(inputs)

        table = PromptImages()
        images = [table.add(url, processor.layout(url)) for url in urls]
        ids = with_image_ids(inputs["input_ids"][0].tolist(), processor.facts.token_id, images)
        ours = Vision(rules, processor, table, tower).for_pass([Span(np.array(ids), 0, len(ids))])

        tensors = {name for name, value in own.items() if isinstance(value, Tensor)}
        if tensors - _COMPARED:
            raise MismatchError(f"its layers also get {min(tensors - _COMPARED)}")
        _compare_features(ours, own)
        _compare_positions(ours, own.get("position_ids"), len(ids))
        for layer, kind in enumerate(layer_types(tower.config.get_text_config())):
            masks = own.get("attention_mask")
            mask = masks.get(kind) if isinstance(masks, dict) else masks
            _compare_looking_ahead(ours, layer in rules.two_way_layers, mask, len(ids))


def _noise(size: tuple[int, int]) -> str:
    pixels = np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return to_url(file.getvalue())


def _compare_features(ours: PassImages, own: dict[str, Any]) -> None:
    assert ours.features is not None
    expected = [own["inputs_embeds"], *(own.get("deepstack_visual_embeds") or ())]
    found = [ours.embed(torch.zeros_like(expected[0])), *ours.features.deeper]
    if len(found) != len(expected):
        raise MismatchError("other layers get an image's features")
    for one, other in zip(found, expected, strict=True):
        error = (one.float() - other.float()).norm() / other.float().norm()
        if not error <= _TOLERANCE:
            raise MismatchError(f"an image's features differ by {error:.1%}")


def _compare_positions(ours: PassImages, own: Tensor | None, tokens: int) -> None:
    plain = np.arange(tokens)
    expected = plain if own is None else own.reshape(-1, tokens)[-3:].cpu().numpy()
    found = plain if ours.positions is None else ours.positions[1:]
    if (found != expected).any():
        raise MismatchError("the positions in and after an image differ")


def _compare_looking_ahead(
    ours: PassImages, is_two_way: bool, mask: Tensor | None, tokens: int
) -> None:
    """Compare which later tokens each token sees. Without a full mask, a model is causal."""
    expected = np.zeros((tokens, tokens), bool)
    if mask is not None and mask.dim() == 4:
        expected = (mask[0, 0] == 0).cpu().numpy()
    found = np.zeros_like(expected)
    for run in ours.runs if is_two_way else ():
        own_tokens = slice(run.first, run.first + run.length)
        found[own_tokens, own_tokens] = True
    if np.triu(found != expected, 1).any():
        raise MismatchError("an image's tokens attend to other tokens")
