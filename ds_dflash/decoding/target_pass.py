"""A transformers causal LM, run on the packed tokens of many sequences. Its own code does all but the attention."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from ds_dflash.compiler import Compiler
from ds_dflash.decoding.borrowing import borrow, join_products, over_any_length
from ds_dflash.decoding.cache import Pass, attend_cached
from ds_dflash.decoding.mixers import DeltaMixer, ForeignMixer
from ds_dflash.errors import UserError
from ds_dflash.kernels.paged import NO_WINDOW
from ds_dflash.target.outline import (
    RECURRENT_LAYER,
    decodable_tokens,
    layer_list,
    layer_types,
    mixer_name,
)
from ds_dflash.target.packing import use_attention

_ATTENTION = "cached_pages"


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any
) -> tuple[Tensor, None]:
    scale, window = given.get("scaling") or query.shape[-1] ** -0.5, module.cached_window
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend_cached(
        query, key, value, scale, window, True, given.get("softcap"), given.get("s_aux")
    )[None], None


AttentionInterface.register(_ATTENTION, _paged_attention)


def _run_layer(layer: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, x, *args, **kwargs)


class TargetPass:
    """The model stays usable by its owner. ``windows`` has the sliding window of each layer that has one."""

    def __init__(
        self,
        model: Any,
        windows: Mapping[int, int | None],
        tapped: Sequence[int],
        compiler: Compiler,
        context: int = 0,
    ) -> None:
        self._model, self._tapped = borrow(model), tapped
        self._states: dict[int, Tensor] = {}
        config, self.layers = self._model.config.get_text_config(), layer_list(self._model)
        use_attention(self._model, _ATTENTION)
        self.recurrent, self.foreign = RECURRENT_LAYER in layer_types(config), False
        self._last_position = max(decodable_tokens(config) or NO_WINDOW, context) - 1
        compiled = over_any_length(compiler, _run_layer, axis=1)
        for index, (kind, layer) in enumerate(zip(layer_types(config), self.layers, strict=False)):
            for module in layer.modules():
                module.cached_window = windows.get(index) or NO_WINDOW
            ours = kind != RECURRENT_LAYER or _replace_mixer(layer, config)
            self.foreign |= not ours
            if ours and compiler.backend != "none":
                join_products(layer)
            layer.forward = partial(
                self._run, index, partial(compiled if ours else _run_layer, layer)
            )

    def __call__(
        self, tokens: Tensor, current: Pass, wanted: Tensor | int = 0
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits after the tokens numbered in ``wanted``, or all; and each tapped layer's output, [tokens, H]."""
        # What a sequence computes after its end is dropped, but must not run off a table of positions.
        positions = current.packing.positions.clamp(max=self._last_position)
        with current.current():
            output = self._model(
                tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=wanted
            )
        return output.logits[0], [self._states.pop(index) for index in self._tapped]

    def _run(self, index: int, run: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = run(x, args, kwargs)
        if index in self._tapped:
            states = output[0] if isinstance(output, tuple) else output
            if states.dim() != 3:
                raise UserError(
                    "The target's layers pass on several residual streams, which no drafter can read."
                )
            self._states[index] = states[0]
        return output


def _replace_mixer(layer: nn.Module, config: Any) -> bool:
    """Returns whether it now runs on our kernel."""
    mixer = getattr(layer, name := mixer_name(layer))
    setattr(
        layer, name, DeltaMixer(mixer) if DeltaMixer.suits(mixer) else ForeignMixer(mixer, config)
    )
    return DeltaMixer.suits(mixer)
