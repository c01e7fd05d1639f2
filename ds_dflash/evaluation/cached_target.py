"""A transformers causal LM decoding one sequence, with a cache that can take back rejected tokens."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ds_dflash.errors import UserError


class CachedTarget(ExitStack):
    """A context manager, since it hooks the model: call ``prefill``, then ``step``, or ``verify`` and ``keep``."""

    def __init__(self, model: Any, tapped: Sequence[int] = ()) -> None:
        super().__init__()
        self._model, self._layers, self._tapped = model, model.get_decoder().layers, tapped
        self._cache = DynamicCache(config=model.config.get_text_config())
        # transformers renamed this argument within the versions that we support.
        self._keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._recurrent = [i for i, layer in enumerate(self._cache.layers) if hasattr(layer, "recurrent_states")]
        if not all(hasattr(self._layers[index], "linear_attn") for index in self._recurrent):
            raise UserError(f"The recurrent layers of {model.config.model_type} models cannot take back a draft.")
        self._states: dict[int, Tensor] = {}
        self._mixer_inputs: dict[int, dict[str, Any]] = {}
        self._before: dict[int, Any] = {}
        self._unconfirmed = 0

    def __enter__(self) -> "CachedTarget":
        for index in self._tapped:
            self.enter_context(self._layers[index].register_forward_hook(partial(self._tap, index)))
        for index in self._recurrent if self._tapped else ():
            mixer = self._layers[index].linear_attn
            self.enter_context(mixer.register_forward_pre_hook(partial(self._note_input, index), with_kwargs=True))
        return self

    def prefill(self, tokens: Tensor) -> Tensor:
        """The logits after the last of ``tokens``, [1, vocabulary]."""
        logits = self._forward(tokens, logits_to_keep=1)
        if logits.isnan().any():
            raise UserError("The target's logits are NaN: its weights are damaged, or overflow in this precision.")
        for layer in self._cache.layers if self._tapped else ():
            if getattr(layer, "is_sliding", False):
                # Otherwise a draft would push keys out of the window that its rejection brings back in.
                layer.activate_past_recording()
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after each of ``tokens``, which stay in the cache."""
        return self._forward(tokens)

    def verify(self, tokens: Tensor) -> Tensor:
        """The logits after each of ``tokens``. ``keep`` must then say how many of them stay."""
        self._before = {index: copy.deepcopy(self._cache.layers[index]) for index in self._recurrent}
        self._unconfirmed = len(tokens)
        return self._forward(tokens)

    def keep(self, count: int) -> None:
        """Leave the cache as if only the first ``count`` verified tokens had been seen."""
        surplus = self._unconfirmed - count
        for index, layer in enumerate(self._cache.layers):
            if index not in self._before:
                layer.crop(-surplus)
            elif surplus:
                # A recurrent state cannot be cut, so this layer's mixer alone goes over the kept tokens again.
                self._cache.layers[index] = self._before[index]
                inputs = self._mixer_inputs[index]
                self._layers[index].linear_attn(**{**inputs, "hidden_states": inputs["hidden_states"][:, :count]})

    def features(self) -> Tensor:
        """The tapped layers' outputs in the last pass, [tapped layers, tokens, H]."""
        return torch.cat([self._states[index] for index in self._tapped])

    def _forward(self, tokens: Tensor, **options: Any) -> Tensor:
        return self._model(input_ids=tokens[None], use_cache=True, **{self._keyword: self._cache}, **options).logits[0]

    def _tap(self, index: int, module: Any, inputs: Any, output: Any) -> None:
        self._states[index] = output[0] if isinstance(output, tuple) else output

    def _note_input(self, index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._mixer_inputs[index] = {**kwargs, "hidden_states": args[0]} if args else kwargs
