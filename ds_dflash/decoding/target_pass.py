"""A transformers causal LM, run on the packed tokens of many sequences. Its own code does all but the attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from ds_dflash.decoding.borrowing import borrow, join_products, over_any_length
from ds_dflash.decoding.cache import Pass, attend_cached
from ds_dflash.decoding.mixers import DeltaMixer, ForeignMixer
from ds_dflash.errors import UserError
from ds_dflash.kernels.paged import NO_WINDOW
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.target.facts import ATTENTION_LAYERS, RECURRENT_LAYER, layer_types

_ATTENTION = "ds_dflash_paged"
_MIXER_NAMES = "linear_attn", "mamba", "mixer"
_USE_A_SERVER = "serve it with another engine, and for generate set generate.endpoint"


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any
) -> tuple[Tensor, None]:
    scale, window = given.get("scaling") or query.shape[-1] ** -0.5, given.get("sliding_window") or NO_WINDOW
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend_cached(query, key, value, scale, window, True, given.get("softcap"), given.get("s_aux"))[None], None


AttentionInterface.register(_ATTENTION, _paged_attention)


def _run_layer(layer: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, x, *args, **kwargs)


class TargetPass:
    """The model stays usable by its owner."""

    def __init__(self, model: Any, tapped: Sequence[int], compiler: Compiler) -> None:
        self._model, self._tapped = borrow(model), tapped
        self._states: dict[int, Tensor] = {}
        config = self._model.config.get_text_config()
        kinds, layers = layer_types(config), getattr(self._model.get_decoder(), "layers", ())
        if unknown := set(kinds) - {*ATTENTION_LAYERS, RECURRENT_LAYER}:
            raise UserError(f"The target's {min(unknown)} layers cannot be decoded here; {_USE_A_SERVER}.")
        if not model._can_set_attn_implementation() or not set(kinds) & set(ATTENTION_LAYERS):
            raise UserError(f"{type(model).__name__} does not use transformers' attention interface; {_USE_A_SERVER}.")
        config._attn_implementation = _ATTENTION
        self.recurrent, self.foreign = RECURRENT_LAYER in kinds, False
        self._last_position = getattr(config, "max_position_embeddings", NO_WINDOW) - 1
        compiled = over_any_length(compiler, _run_layer, axis=1)
        for index, (kind, layer) in enumerate(zip(kinds, layers, strict=False)):
            ours = kind != RECURRENT_LAYER or _replace_mixer(layer, config)
            self.foreign |= not ours
            if ours and compiler.backend != "none":
                join_products(layer)
            layer.forward = partial(self._run, index, partial(compiled if ours else _run_layer, layer))

    def __call__(self, tokens: Tensor, current: Pass, wanted: Tensor | int = 0) -> tuple[Tensor, list[Tensor]]:
        """The logits after the tokens numbered in ``wanted``, or all; and each tapped layer's output, [tokens, H]."""
        # What a sequence computes after its end is dropped, but must not run off a table of positions.
        positions = current.packing.positions.clamp(max=self._last_position)
        with current.current():
            output = self._model(tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=wanted)
        return output.logits[0], [self._states.pop(index) for index in self._tapped]

    def _run(self, index: int, run: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = run(x, args, kwargs)
        if index in self._tapped:
            self._states[index] = (output[0] if isinstance(output, tuple) else output)[0]
        return output


def _replace_mixer(layer: nn.Module, config: Any) -> bool:
    """Returns whether it now runs on our kernel."""
    name = next((name for name in _MIXER_NAMES if getattr(layer, name, None) is not None), None)
    if name is None:
        raise UserError(f"The recurrent layers of {config.model_type} models cannot be decoded here; {_USE_A_SERVER}.")
    mixer = getattr(layer, name)
    setattr(layer, name, DeltaMixer(mixer) if DeltaMixer.suits(mixer) else ForeignMixer(mixer, config))
    return DeltaMixer.suits(mixer)
